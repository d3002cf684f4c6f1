#include "gpu/device/block.cuh"
#include "gpu/dispatch/obstacle.h"
#include "gpu/nvidia/regroup/pairs.h"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia::regroup {
namespace {

constexpr int kThreads = 256;
constexpr int kNoBucket = -1;
// A pair costs several times as much as a block does in the dense kernels' walk.
constexpr int kLeastBlocksPerEntry = 4;
constexpr int kLeastRows = 256;                   // in a pass
constexpr int64_t kMostItems = int64_t{1} << 29;  // rows, or the pairs or buckets of a pass
// Passes this large make launch overhead negligible.
constexpr uint64_t kAmpleBytes = uint64_t{1} << 30;

FA_DEVICE int grid_index() { return static_cast<int>(blockIdx.x * kThreads + threadIdx.x); }

__global__ void __launch_bounds__(kThreads) zero_kernel(uint4* data, int64_t count) {
  await_predecessor();
  for (int64_t i = grid_index(); i < count; i += int64_t{gridDim.x} * kThreads) data[i] = {};
}

// Also checks that the pair's entry is in order.
FA_DEVICE int find_bucket(const Pairs& pairs, int pair) {
  const Attention& a = pairs.a;
  const Row row = pairs.locate(pairs.rows.begin + pair / pairs.entries);
  const Sequence sequence = pairs.sequence(row.b);
  if (row.query >= sequence.q_len || sequence.q_len > a.most_queries) return kNoBucket;
  const KeptRow list = a.kept.row(row.b, row.head, row.query);
  const int i = pair % pairs.entries;
  if (!list.is_in_order(i)) a.faults->raise(Fault::kBlockLists, row.b);
  const auto block = static_cast<int>(list.entry(i));
  if (block < 0 || block >= ceil_div(sequence.k_len, a.kept.keys) ||
      pairs.in_block(sequence.keys_of(row.query), block).size() == 0) {
    return kNoBucket;
  }
  const int first =
      a.cu_k ? sequence.k_start / a.kept.keys + row.b : row.b * ceil_div(a.k_tokens, a.kept.keys);
  return (row.head / pairs.group - pairs.key_heads().begin) * pairs.head_buckets + first + block;
}

// Counts each bucket's pairs, and leaves a pair's rank among them in place of its slot.
__global__ void __launch_bounds__(kThreads) count_kernel(const __grid_constant__ Pairs pairs) {
  await_predecessor();
  const int pair = grid_index();
  const int bucket = pair < pairs.count() ? find_bucket(pairs, pair) : kNoBucket;
  const unsigned peers = __match_any_sync(kAllLanes, bucket);
  const int before = __popc(peers & ((1U << lane_index()) - 1));
  int first = kNoSlot;
  if (bucket != kNoBucket && before == 0) {
    first = atomicAdd(&pairs.buckets[bucket].size, __popc(peers));
  }
  first = __shfl_sync(kAllLanes, first, __ffs(static_cast<int>(peers)) - 1);
  if (pair >= pairs.count()) return;
  pairs.bucket_of[pair] = bucket;
  pairs.slot_of[pair] = bucket != kNoBucket ? first + before : kNoSlot;
}

// The block adds its threads' counts to `total`. Returns where this thread's range starts.
FA_DEVICE int reserve(int* total, int count) {
  __shared__ int first;
  int sum = 0;
  const int through = block_prefix_sum<kThreads>(count, sum);
  if (threadIdx.x == 0) first = atomicAdd(total, sum);
  __syncthreads();
  return first + through - count;
}

__global__ void __launch_bounds__(kThreads) reserve_kernel(const __grid_constant__ Pairs pairs) {
  await_predecessor();
  const int bucket = grid_index();
  const bool exists = bucket < pairs.bucket_count();
  const int size = exists ? pairs.buckets[bucket].size : 0;
  const int first_slot = reserve(&pairs.totals->slots, size);
  const int first_batch = reserve(&pairs.totals->batches, ceil_div(size, pairs.batch_size));
  if (!exists) return;
  pairs.buckets[bucket].first_slot = first_slot;
  pairs.buckets[bucket].first_batch = first_batch;
}

// The first pair of each batch describes it.
__global__ void __launch_bounds__(kThreads) fill_kernel(const __grid_constant__ Pairs pairs) {
  await_predecessor();
  const int pair = grid_index();
  if (pair >= pairs.count() || pairs.bucket_of[pair] == kNoBucket) return;
  const Bucket& bucket = pairs.buckets[pairs.bucket_of[pair]];
  const int rank = pairs.slot_of[pair];
  const int slot = bucket.first_slot + rank;
  const int number = pairs.rows.begin + pair / pairs.entries;
  pairs.slot_of[pair] = slot;
  pairs.row_in[slot] = number;
  if (rank % pairs.batch_size != 0) return;
  const Row row = pairs.locate(number);
  const uint32_t block = pairs.a.kept.row(row.b, row.head, row.query).entry(pair % pairs.entries);
  pairs.batches[bucket.first_batch + rank / pairs.batch_size] = {
      row.b,
      row.head / pairs.group,
      static_cast<int>(block),
      {slot, slot + lesser(bucket.size - rank, pairs.batch_size)}};
}

// An upper bound on the pieces of `size` tokens in all sequences.
int64_t most_pieces(const Attention& a, bool ragged, int tokens, int size) {
  return ragged ? int64_t{tokens} / size + a.batch : int64_t{a.batch} * ceil_div(tokens, size);
}

int64_t query_pieces(const Attention& a, int size) {
  return most_pieces(a, static_cast<bool>(a.cu_q), a.q_tokens, size);
}

int64_t key_blocks(const Attention& a) {
  return most_pieces(a, static_cast<bool>(a.cu_k), a.k_tokens, a.kept.keys);
}

// Of q, k and v together.
uint64_t input_bytes(const Attention& a) {
  const auto queries = static_cast<uint64_t>(a.cu_q ? 1 : a.batch) * a.q_tokens;
  const auto keys = a.pages ? static_cast<uint64_t>(a.pages.count) * a.pages.size
                            : static_cast<uint64_t>(a.cu_k ? 1 : a.batch) * a.k_tokens;
  return 2 * (queries * a.q_heads * a.head_size + keys * a.k_heads * (a.head_size + a.value_size));
}

}  // namespace

void zero(const Queue& queue, void* data, int64_t bytes) {
  const auto blocks = lesser<int64_t>(ceil_div<int64_t>(bytes / 16, kThreads), 1 << 16);
  launch<zero_kernel>(queue, {static_cast<int>(blocks), kThreads}, static_cast<uint4*>(data),
                      bytes / 16);
}

bool Passes::suit(const Attention& a, int piece_queries, bool whole_heads) {
  const KeptBlocks& kept = a.kept;
  if (!kept || !kept.are_lists() || kept.queries != 1 || kept.entries == 0) return false;
  if (size_obstacle(a)) return false;
  for (const Rows* t : {&a.q, &a.k, &a.v}) {
    if (alignment_obstacle(*t) != nullptr) return false;
  }
  // k's extent depends on the rest of the batch.
  if (!a.batch_invariant && kept.entries > ceil_div(a.k_tokens, kept.keys) / kLeastBlocksPerEntry) {
    return false;
  }
  const int64_t tokens = query_pieces(a, piece_queries) * piece_queries;
  if (tokens > kMostItems / a.q_heads || key_blocks(a) > kMostItems / 2) return false;
  return (whole_heads ? tokens * a.group() : kLeastRows) <= kMostItems / kept.entries;
}

Passes::Passes(const Attention& a, const Needs& needs) {
  const int size = needs.piece_queries;
  pairs_.a = a;
  pairs_.queries = {size, ceil_div(a.q_tokens, size), nullptr,
                    static_cast<int>(query_pieces(a, size))};
  pairs_.group = a.group();
  pairs_.entries = a.kept.entries;
  pairs_.head_rows = pairs_.queries.most * size * a.group();
  pairs_.head_buckets = static_cast<int>(key_blocks(a));
  pairs_.batch_size = needs.batch_size;

  // The budget grows with the inputs, so that buckets stay as full at any length.
  const uint64_t inputs = input_bytes(a);
  const uint64_t budget = lesser(inputs, greater(inputs / 4, kAmpleBytes));
  const int head_rows = pairs_.head_rows;
  const int least = needs.whole_heads ? head_rows : lesser(head_rows, kLeastRows);
  for (int passes = 1;; passes += ceil_div(passes, 8)) {
    rows_ = greater(ceil_div(all_rows(), passes), least);
    if (rows_ > head_rows) rows_ = rows_ / head_rows * head_rows;
    if (rows_ == least || fits(needs, budget)) break;
  }
}

// A pass that is shorter than a key head may straddle two.
int Passes::key_heads() const {
  return rows_ >= pairs_.head_rows ? rows_ / pairs_.head_rows : lesser(pairs_.a.k_heads, 2);
}

bool Passes::fits(const Needs& needs, uint64_t budget) {
  if (pairs() > kMostItems || int64_t{key_heads()} * pairs_.head_buckets > kMostItems) return false;
  constexpr uint64_t kAlignmentBytes = 1024;  // lost between the caller's parts
  Carver carver{0, needs.bytes + kAlignmentBytes + pairs() * needs.pair_bytes +
                       rows_ * needs.row_bytes + key_heads() * needs.head_bytes};
  lay_out(carver);
  return carver.used <= budget;
}

void Passes::lay_out(Carver& carver) {
  const int64_t buckets = int64_t{key_heads()} * pairs_.head_buckets;
  carver.take(pairs_.totals, 1);
  carver.take(pairs_.buckets, buckets);
  carver.take(pairs_.bucket_of, pairs());
  carver.take(pairs_.slot_of, pairs());
  carver.take(pairs_.row_in, pairs());
  carver.take(pairs_.batches, pairs() / pairs_.batch_size + lesser(buckets, pairs()));
}

Pairs Passes::invert(const Queue& queue, int pass, const Sequence* sequences,
                     int* pieces_before) const {
  Pairs pairs = pairs_;
  pairs.sequences = sequences;
  pairs.queries.before = pieces_before;
  pairs.rows = {pass * rows_, lesser((pass + 1) * rows_, all_rows())};
  zero(queue, pairs.totals,
       reinterpret_cast<char*>(pairs.buckets + pairs.bucket_count()) -
           reinterpret_cast<char*>(pairs.totals));
  const Grid all_pairs{ceil_div(pairs.count(), kThreads), kThreads};
  launch<count_kernel>(queue, all_pairs, pairs);
  launch<reserve_kernel>(queue, {ceil_div(pairs.bucket_count(), kThreads), kThreads}, pairs);
  launch<fill_kernel>(queue, all_pairs, pairs);
  return pairs;
}

}  // namespace flashattn::gpu::nvidia::regroup
