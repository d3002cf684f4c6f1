// Which calls are decoded, and how their rows form tiles.
#pragma once

#include "gpu/dispatch/obstacle.h"

namespace flashattn::gpu {

inline constexpr int kDecodeRows = 16;  // of a tile

// The heads and the tokens that may share a tile. Its rows read the same key head, and keep the
// same blocks of it.
int tile_group(const Attention& a);
int tile_tokens(const Attention& a);

// What decoding asks of the tensors, whatever the options.
Obstacle cache_obstacle(const Attention& a);

Obstacle decode_obstacle(const Attention& a);

// Up to this many queries, a sequence is served better by decoding than by tiles of queries.
int most_decoded_queries(const Attention& a);

// Whether the call's sequences with that few queries are decoded.
bool decodes_short_sequences(const Attention& a);

}  // namespace flashattn::gpu
