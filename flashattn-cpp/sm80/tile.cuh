// The names that both kernels take from the shared tiles.
#pragma once

#include "cuda/tile.cuh"

namespace flashattn::sm80 {

using cuda::await_tiles;
using cuda::clear;
using cuda::Fragment;
using cuda::kWarpRows;
using cuda::left;
using cuda::loader_of;
using cuda::multiply;
using cuda::Over;
using cuda::PackedFragment;
using cuda::right;
using cuda::round_square;
using cuda::row_of;
using cuda::Square;
using cuda::Tile;
using cuda::write_fragment;

}  // namespace flashattn::sm80
