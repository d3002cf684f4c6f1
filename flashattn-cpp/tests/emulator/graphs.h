// HIP's functions for graphs. The library calls none of them, but its users and its tests do.
#pragma once

#include "common/hip.h"

namespace flashattn::hip {

extern "C" {
Status hipStreamBeginCapture(void* stream, int mode);
Status hipStreamEndCapture(void* stream, void** graph);
Status hipGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long flags);
Status hipGraphLaunch(void* executable, void* stream);
Status hipGraphExecDestroy(void* executable);
Status hipGraphDestroy(void* graph);
}

}  // namespace flashattn::hip
