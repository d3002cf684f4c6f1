#pragma once

#include "common/backend.h"

namespace flashattn::gpu {

void copy(const Queue& queue, const Copy& copy);
void copy_rows(const Queue& queue, const RowCopy& copy);

}  // namespace flashattn::gpu
