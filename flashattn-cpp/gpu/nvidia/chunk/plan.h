// Chunks: attention whose rows are a sequence's queries times the heads of a GQA group, so that a
// tile reads its keys once for all of them. A kernel plans the call on the device, a persistent
// grid claims the jobs, and a third merges partial results. See docs/kernels/chunks.md.
#pragma once

#include "gpu/dispatch/kernel.h"
#include "gpu/math/softmax_state.cuh"

namespace flashattn::gpu::nvidia {

// What the plan needs to know of a main loop.
struct ChunkShape {
  int tile_rows;
  int block_keys;
  int workers;       // the thread blocks that the card runs at once
  int balance_rows;  // with so many rows, a key takes as long to multiply as to read from memory
};

// Some queries, and their keys from a block on. Span b is sequence b's own. Any further one is a
// prefix that neighbouring sequences share, and has all their queries as those of one sequence.
struct alignas(16) Span {
  Sequence sequence;
  int batch;  // of its first query, and of its pages
  int first_block;
  int parent;      // the span that has the blocks before, or -1
  int tiles;       // in each key head
  int steps;       // the blocks of its longest tile
  int mean_steps;  // and of an average one
  int parts;       // into which each tile's blocks are split
  int first_slot;  // of its partial results, or -1 if it has none
};

// A job of a span, in every key head; or a query of a sequence.
struct alignas(8) SpanItem {
  int span;
  int index;
};

// Jobs that tensor cores bound wait in queue 0, and those that memory bounds in queue 1. Workers
// take from both at once, so that each kind hides the other's time.
struct JobQueues {
  int claimed[2];
  int count[2];
  int first_item[2];
  int starters;  // the workers that begin with queue 0
  int merged_queries;
  int most_parts;
};

// The plan, in the workspace. A slot holds the partial results of all heads of one query.
struct ChunkPlan {
  JobQueues* queues;
  // For each sequence: -1 if it has a bad page or parent, or else its Tree::trunk, which without a
  // tree is all its queries.
  int* trunks;
  int* shared_blocks;  // with the sequence before; null if prefixes are not shared
  Span* spans;
  SpanItem* jobs;
  SpanItem* merged_queries;
  uint16_t* outputs;     // [slot, head, value_size], normalised
  SoftmaxState* states;  // [slot, head]
};

struct ChunkParams {
  ChunkPlan plan;
  Range query_counts;  // sequences with other numbers of queries are left to another kernel
  ChunkShape shape;
  int most_split_jobs;  // in one key head, that the slots have room for
  Divisor block_keys, group, q_tokens, k_heads;
  float scale_log2;
  Attention a;
};

// The nested prefixes that one sequence may share.
inline constexpr int kMostSharedLevels = 3;
// Only sequences of up to so many rows share one: more keep the tensor cores busy anyway.
inline constexpr int kMostSharingRows = 128;

// Whether the call's hint of a shared prefix is followed.
bool shares_prefixes(const Attention& a);

// A call's parameters, and the size of the workspace that they point into.
struct ChunkCall {
  ChunkCall(const AttentionTask& task, ChunkShape shape, void* workspace);

  ChunkParams params;
  uint64_t workspace_bytes;
};

void launch_plan(const Queue& queue, const ChunkParams& params);
void launch_merge(const Queue& queue, const ChunkParams& params);

}  // namespace flashattn::gpu::nvidia
