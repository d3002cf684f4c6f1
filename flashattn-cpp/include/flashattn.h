/* The C ABI of flashattn: exact, memory-efficient attention on CPUs and GPUs.
 *
 * A function that can fail returns FLASHATTN_OK or another status, and then writes the cause to
 * `error`, which may be NULL. No function prints, exits or lets an exception out.
 *
 * A struct whose first member is `size` can grow in later releases: zero it, then set `size` to its
 * sizeof. Every function may be called from any thread, and leaves the thread's current GPU as it
 * was. Calls on one stream must not overlap in time.
 */
#ifndef FLASHATTN_H
#define FLASHATTN_H

#include <stdint.h>

#ifndef FLASHATTN_API
#define FLASHATTN_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

/** What a function returns. */
enum {
  FLASHATTN_OK = 0,
  /** The host found a bad argument. Nothing has run. */
  FLASHATTN_INVALID_ARGUMENT = 1,
  /** A kernel found bad offsets, lengths, pages, positions or new tokens in device memory. The
     stream stays usable. On the CPU the operation itself returns this. */
  FLASHATTN_INVALID_DATA = 2,
  /** The call is not possible now, such as a wait during graph capture. */
  FLASHATTN_INVALID_STATE = 3,
  /** The device, its driver or its plug-in is missing. */
  FLASHATTN_UNAVAILABLE = 4,
  FLASHATTN_OUT_OF_MEMORY = 5,
  /** The driver or the operating system reported a failure. */
  FLASHATTN_FAILURE = 6,
  /** The GPU has failed for good, as after any program's stray access: this process can run nothing
     more on it. */
  FLASHATTN_DEVICE_LOST = 7
};

/** The cause of a failure, as NUL-terminated UTF-8. */
typedef struct flashattn_error {
  char message[512];
} flashattn_error;

/* ---- Devices and back ends ---- */

/** Kinds of device, numbered as in DLPack. */
enum { FLASHATTN_DEVICE_CPU = 1, FLASHATTN_DEVICE_CUDA = 2, FLASHATTN_DEVICE_ROCM = 10 };

/** Sets of kernels. The CPU's is built in, and each of the others is a plug-in. */
enum {
  FLASHATTN_BACKEND_CPU = 1,
  FLASHATTN_BACKEND_SM90 = 2,
  FLASHATTN_BACKEND_SM80 = 3,
  FLASHATTN_BACKEND_ROCM = 4
};

typedef struct flashattn_device_info {
  uint64_t size;
  char name[128];
  /** The device's memory in bytes; 0 for the CPU. */
  uint64_t memory;
} flashattn_device_info;

/** Counts the devices of a kind by asking its driver; FLASHATTN_UNAVAILABLE if there is none. */
FLASHATTN_API int32_t flashattn_device_count(int32_t device_type, int32_t* count,
                                             flashattn_error* error);

FLASHATTN_API int32_t flashattn_device_describe(int32_t device_type, int32_t device_id,
                                                flashattn_device_info* info,
                                                flashattn_error* error);

/** Returns FLASHATTN_OK if the hardware and the driver suit a back end. Needs no plug-in. */
FLASHATTN_API int32_t flashattn_backend_probe(int32_t backend, int32_t device_id,
                                              flashattn_error* error);

/** Opens a back end's plug-in, such as libflashattn_sm90.so. Does nothing if it is already open. */
FLASHATTN_API int32_t flashattn_backend_load(int32_t backend, const char* path,
                                             flashattn_error* error);

/** Sets how many threads a CPU call uses, the caller's included; 0 means one for each core that the
 * process may use. */
FLASHATTN_API int32_t flashattn_cpu_set_threads(int32_t threads, flashattn_error* error);

FLASHATTN_API int32_t flashattn_cpu_threads(void);

/** Selects the CPU kernels: "portable", "neon", "avx2", "avx512", "avx512-bf16" or "amx"; NULL for
 * the fastest that the processor has. FLASHATTN_UNAVAILABLE if it lacks the instructions. */
FLASHATTN_API int32_t flashattn_cpu_set_instruction_set(const char* name, flashattn_error* error);

FLASHATTN_API const char* flashattn_cpu_instruction_set(void);

/* ---- Streams ---- */

/** An ordered queue of work on one device. On the CPU, work is done when its call returns. */
typedef struct flashattn_stream flashattn_stream;

FLASHATTN_API int32_t flashattn_stream_create(int32_t backend, int32_t device_id,
                                              flashattn_stream** stream, flashattn_error* error);

/** Queues work on the caller's cudaStream_t or hipStream_t, which must outlive the result. */
FLASHATTN_API int32_t flashattn_stream_wrap(int32_t backend, int32_t device_id, void* handle,
                                            flashattn_stream** stream, flashattn_error* error);

/** The stream's cudaStream_t or hipStream_t; NULL on the CPU. */
FLASHATTN_API void* flashattn_stream_handle(const flashattn_stream* stream);

/** Waits for the queued work, then does what flashattn_stream_check does. */
FLASHATTN_API int32_t flashattn_stream_synchronize(flashattn_stream* stream,
                                                   flashattn_error* error);

/** Reports, once, bad data that finished work has found. Does not wait. */
FLASHATTN_API int32_t flashattn_stream_check(flashattn_stream* stream, flashattn_error* error);

/** Does what flashattn_stream_synchronize does and frees the stream, but not the memory allocated
 * through it. Only after FLASHATTN_INVALID_STATE (a graph is being captured) does it still exist.
 */
FLASHATTN_API int32_t flashattn_stream_destroy(flashattn_stream* stream, flashattn_error* error);

/** Sets `graph` to a number for the graph that is being captured from the stream, or else to 0. */
FLASHATTN_API int32_t flashattn_stream_capture(flashattn_stream* stream, uint64_t* graph,
                                               flashattn_error* error);

/** Sets `exists` to 1 while such a graph, of any stream of this back end, can still run, and to 0
 * soon after it, its copies and its instances have been destroyed. */
FLASHATTN_API int32_t flashattn_graph_exists(flashattn_stream* stream, uint64_t graph,
                                             int32_t* exists, flashattn_error* error);

/* ---- Events ---- */

/** The end of the work that a stream had queued at some time. It may outlive the stream. */
typedef struct flashattn_event flashattn_event;

/** Makes an event for the work queued so far; FLASHATTN_INVALID_STATE during graph capture. */
FLASHATTN_API int32_t flashattn_event_record(flashattn_stream* stream, flashattn_event** event,
                                             flashattn_error* error);

/** Sets `done` to 1 if the event's work is done, or else to 0. Does not wait. */
FLASHATTN_API int32_t flashattn_event_query(const flashattn_event* event, int32_t* done,
                                            flashattn_error* error);

/** Waits for the event's work. */
FLASHATTN_API int32_t flashattn_event_synchronize(const flashattn_event* event,
                                                  flashattn_error* error);

/** Makes the stream's later work wait for an event. Among GPUs of one kind the host does not wait.
 * FLASHATTN_INVALID_STATE during graph capture. */
FLASHATTN_API int32_t flashattn_stream_await(flashattn_stream* stream, const flashattn_event* event,
                                             flashattn_error* error);

/** Frees an event at once. Streams that await it still do. */
FLASHATTN_API int32_t flashattn_event_destroy(flashattn_event* event, flashattn_error* error);

/* ---- Memory and tensors ---- */

/** Allocates uninitialised memory on the stream's device, aligned to 256 bytes; NULL for 0 bytes.
 */
FLASHATTN_API int32_t flashattn_allocate(flashattn_stream* stream, uint64_t bytes, void** address,
                                         flashattn_error* error);

/** Waits for the device's queued work, then frees what flashattn_allocate returned. After
 * FLASHATTN_INVALID_STATE (a graph is being captured) the memory is still allocated. */
FLASHATTN_API int32_t flashattn_free(flashattn_stream* stream, void* address,
                                     flashattn_error* error);

/** Allocates pinned host memory, as flashattn_allocate does the device's. GPUs of the stream's kind
 * reach it too, so a tensor in it may be described as on one of them: copies are then queued. */
FLASHATTN_API int32_t flashattn_allocate_pinned(flashattn_stream* stream, uint64_t bytes,
                                                void** address, flashattn_error* error);

/** Frees what flashattn_allocate_pinned returned, which no queued work may use. */
FLASHATTN_API int32_t flashattn_free_pinned(flashattn_stream* stream, void* address,
                                            flashattn_error* error);

/** Checks, as far as the driver can tell, that the stream's device can reach the given memory. */
FLASHATTN_API int32_t flashattn_check_memory(flashattn_stream* stream, const void* address,
                                             uint64_t bytes, flashattn_error* error);

/** Kinds of number, numbered as in DLPack. With `type_bits` they give fp32, fp16, bf16, int32, bool
 * (a byte, true unless 0) and the quantised types: int8, uint8, e4m3, e5m2 and uint4x2. The last is
 * FLASHATTN_TYPE_UINT with 4 bits. Its element is a byte that holds two channels, the even one in
 * the low bits.
 *
 * FLASHATTN_TYPE_MLA656, with 8 bits, is not DLPack's. It is for a latent cache whose last axis has
 * 656 bytes that stand for 576 channels: 512 in e4m3, an fp32 scale for each 128 of those, and the
 * last 64 in bf16. */
enum {
  FLASHATTN_TYPE_INT = 0,
  FLASHATTN_TYPE_UINT = 1,
  FLASHATTN_TYPE_FLOAT = 2,
  FLASHATTN_TYPE_BFLOAT = 4,
  FLASHATTN_TYPE_BOOL = 6,
  FLASHATTN_TYPE_E4M3 = 10,
  FLASHATTN_TYPE_E5M2 = 12,
  FLASHATTN_TYPE_MLA656 = 256
};

/** A row of a latent cache of FLASHATTN_TYPE_MLA656: its bytes, its channels, and those of them
 * that are values too. */
enum {
  FLASHATTN_MLA656_BYTES = 656,
  FLASHATTN_MLA656_HEAD_SIZE = 576,
  FLASHATTN_MLA656_VALUE_SIZE = 512
};

/** Limits. A call beyond one is refused. */
enum {
  FLASHATTN_MAX_RANK = 8,
  /** A tensor has up to 2 to this power of elements, and spans no more. */
  FLASHATTN_MAX_ELEMENTS_LOG2 = 56,
  FLASHATTN_MAX_HEAD_SIZE = 576,
  FLASHATTN_MAX_HEADS = 65536,
  /** Of sequences, of pages, and of the tokens on an axis. */
  FLASHATTN_MAX_COUNT = 1000000000,
  /** The earlier blocks that a query picks in a head. */
  FLASHATTN_MAX_BEST_BLOCKS = 64,
  /** The ranges of keys of one query. */
  FLASHATTN_MAX_RANGES = 4,
  FLASHATTN_MAX_CPU_THREADS = 1024,
  /** The kernels that a plan names. */
  FLASHATTN_MAX_KERNELS = 8
};

/** A strided view of memory. */
typedef struct flashattn_tensor {
  /** The first element, aligned to its type. May be NULL if the tensor is empty. */
  void* data;
  /** How many bytes from `data` on may be touched. */
  uint64_t capacity;
  int32_t device_type;
  int32_t device_id;
  int16_t type_code;
  int16_t type_bits;
  int32_t rank;
  int64_t shape[FLASHATTN_MAX_RANK];
  /** In elements, and not negative. 0 broadcasts an input. */
  int64_t strides[FLASHATTN_MAX_RANK];
} flashattn_tensor;

/** Copies between tensors of one shape, rounding to nearest between fp32, fp16 and bf16.
 *
 * Each is on the stream's device or on the CPU. The call is done with CPU memory when it returns,
 * so a copy to the CPU waits for the stream, and does what flashattn_stream_check does. If both are
 * packed and of one type, `from` may instead be on another GPU of the same kind as `to`. */
FLASHATTN_API int32_t flashattn_copy(flashattn_stream* stream, const flashattn_tensor* to,
                                     const flashattn_tensor* from, flashattn_error* error);

/** Queues to += from, for tensors of one shape on the stream's device. Each is fp32, fp16 or bf16,
 * and the sum is made in fp32. */
FLASHATTN_API int32_t flashattn_add(flashattn_stream* stream, const flashattn_tensor* to,
                                    const flashattn_tensor* from, flashattn_error* error);

/** Queues the copies to[to_rows[i]] = from[from_rows[i]] along the first axis, as if in order of i.
 *
 * The tensors are on the stream's device, have one type, and one shape but for that axis. They are
 * the same view, or do not overlap. The lists are in host memory, and are read during the call. */
FLASHATTN_API int32_t flashattn_copy_rows(flashattn_stream* stream, const flashattn_tensor* to,
                                          const int32_t* to_rows, const flashattn_tensor* from,
                                          const int32_t* from_rows, int32_t count,
                                          flashattn_error* error);

/* ---- Operations ----
 *
 * An operation is queued on a stream, and neither allocates nor waits, so a graph can capture it.
 * It reads lengths and offsets on the device each time that it runs. Its workspace is device
 * memory, aligned to 256 bytes, that nothing else uses meanwhile; the contents do not matter.
 */

/** What a kernel does. */
enum {
  /** Attention in tiles of queries. */
  FLASHATTN_KERNEL_FORWARD = 1,
  /** Attention of few queries, with the keys split over the device. */
  FLASHATTN_KERNEL_DECODE = 2,
  FLASHATTN_KERNEL_LATENT = 3,
  /** Attention with both products in 8 bits. */
  FLASHATTN_KERNEL_EIGHT_BIT = 4,
  /** Attention over lists of blocks, with the queries regrouped by block. */
  FLASHATTN_KERNEL_REGROUPED_FORWARD = 5,
  FLASHATTN_KERNEL_PROBS = 6,
  FLASHATTN_KERNEL_BACKWARD = 7,
  FLASHATTN_KERNEL_REGROUPED_BACKWARD = 8,
  FLASHATTN_KERNEL_APPEND = 9,
  FLASHATTN_KERNEL_QUANTIZE = 10,
  FLASHATTN_KERNEL_SUMMARIZE = 11,
  FLASHATTN_KERNEL_SELECT = 12,
  FLASHATTN_KERNEL_SOFTMAX = 13,
  FLASHATTN_KERNEL_SOFTMAX_MATMUL = 14,
  FLASHATTN_KERNEL_MERGE = 15,
  /** Attention in tall tiles whose rows are queries times the heads of a group, with the keys split
     over the device. */
  FLASHATTN_KERNEL_CHUNK = 16,
  /** Copies a cache, or a tensor that the next kernel cannot read, into the workspace. */
  FLASHATTN_KERNEL_GATHER = 17,
  /** Reads the mask, the bias or the ranges once, to find the tiles that can be skipped. */
  FLASHATTN_KERNEL_SURVEY = 18
};

/** What a kernel multiplies with. */
enum {
  /** No matrix instructions. */
  FLASHATTN_INSTRUCTIONS_VECTOR = 1,
  FLASHATTN_INSTRUCTIONS_MMA_SYNC = 2,
  FLASHATTN_INSTRUCTIONS_WGMMA = 3,
  FLASHATTN_INSTRUCTIONS_MFMA = 4
};

/** How an operation would run. */
typedef struct flashattn_plan {
  uint64_t size;
  uint64_t workspace_bytes;
  /** The kernel's name and configuration, for people to read. */
  char kernel[128];
  /** Why the slower, general kernel is taken; empty if a tuned one is. */
  char fallback_reason[256];
  /** What to add to dropout's `offset` so that the next call gets an independent mask. */
  uint64_t offset_advance;
  /** A FLASHATTN_KERNEL_* for each kernel, in the order in which they run, and then zeros. */
  int32_t kernel_kinds[FLASHATTN_MAX_KERNELS];
  /** The FLASHATTN_INSTRUCTIONS_* of each. */
  int32_t kernel_instructions[FLASHATTN_MAX_KERNELS];
  /** From flashattn_prepare_mask_plan: the size of prepared_mask. It may be 0. */
  uint64_t prepared_mask_bytes;
} flashattn_plan;

/** Bits of an operation's `options`. An option's value is read only if its bit is set. */
enum {
  FLASHATTN_CAUSAL = 1,
  FLASHATTN_SCALE = 2,
  FLASHATTN_DIAGONAL = 4,
  FLASHATTN_WINDOW_LEFT = 8,
  FLASHATTN_WINDOW_RIGHT = 16,
  FLASHATTN_SOFTCAP = 32,
  /** No bit of a sequence's result depends on what else is in the batch. */
  FLASHATTN_BATCH_INVARIANT = 64,
  /** Rotary embedding pairs the channels 2n and 2n + 1, or n and n + R / 2. */
  FLASHATTN_ROTARY_INTERLEAVED = 128,
  FLASHATTN_ROTARY_HALVES = 256,
  /** Append computes each new token's scales, and writes them to k_scale and v_scale. */
  FLASHATTN_DYNAMIC_SCALES = 512,
  FLASHATTN_CHUNK = 1024,
  /** Covers `dropout`, `seed` and `offset`. */
  FLASHATTN_DROPOUT = 2048,
  /** The same call gives the same bits in every gradient. */
  FLASHATTN_DETERMINISTIC = 4096,
  FLASHATTN_SCALE_BLOCK = 8192,
  FLASHATTN_PRECISION = 16384,
  /** Covers `block_q` and `block_k`. */
  FLASHATTN_BLOCKS = 32768,
  FLASHATTN_V_FROM_K = 65536,
  /** The rows of a ragged q outside its offsets get results too, as those past q_len do. Otherwise
     they are left alone. */
  FLASHATTN_ALL_ROWS = 131072,
  /** A hint that neighbouring sequences begin with the same pages. The library finds them in
     page_table, and reads them once. It does not change what is computed. */
  FLASHATTN_SHARED_PREFIX = 262144,
  /** Backward writes d_bias. Giving that tensor implies it; a plan needs only this. */
  FLASHATTN_BIAS_GRADIENT = 524288,
  /** Backward has only a shard of the keys that lse covers, and so uses lse as it is. */
  FLASHATTN_MERGED_LSE = 1048576
};

/** How much accuracy attention may trade for speed. All but the last need a 16-bit q. Where a back
 * end has no kernel for that, it is exact; the plan says which it is. */
enum {
  /** Sums products in fp16. */
  FLASHATTN_PRECISION_FP16 = 1,
  /** Quantises q and k to int8, and v to e4m3. */
  FLASHATTN_PRECISION_INT8 = 2,
  /** Quantises all three to e4m3. */
  FLASHATTN_PRECISION_FP8 = 3,
  /** Rounds fp32 inputs, and the output, to bf16. */
  FLASHATTN_PRECISION_BF16 = 4
};

/** Attention: out = softmax(scale * q * k^T) * v over the keys that each query sees.
 *
 * Query i of a sequence stands at position p = i + diagonal. It sees key j if j <= p (causal),
 * j >= p - window_left, j <= p + window_right, j and p lie in one chunk, j lies in one of its
 * ranges and the mask is true, as far as these are set. A query that sees nothing gets out = 0 and
 * lse = -infinity. Query head h reads key head h / (Hq / Hk). An optional tensor is absent if its
 * pointer is NULL.
 *
 * bias, mask and probs are [B, Hq, Sq, Sk], and count queries and keys from each sequence's first.
 * Where lengths are on the device, Sq or Sk is any number that no sequence exceeds.
 *
 * In 8-bit attention q and k are both int8, or each e4m3 or e5m2, and v is any of the three. The
 * output is fp16 or bf16, and its type stands in for q's below. There are no zero points, and
 * scales belong to sequences, even of ragged or paged tensors: they are [B, blocks, H, 1] for q and
 * k and [B, 1, H, Dv] for v, with 1 on any axis. */
typedef struct flashattn_attention_args {
  uint64_t size;
  uint64_t options;
  /** 1 / sqrt(D) by default. */
  double scale;
  /** By default Sk - Sq for each sequence, which aligns its last query with its last key. But dense
   * q and k of one length, with k_len and without q_len or pages, are a right-padded batch, and the
   * default there is 0. */
  int64_t diagonal;
  int64_t window_left;
  int64_t window_right;
  /** Bounds each scaled product x to softcap * tanh(x / softcap). */
  double softcap;
  /** Positions n * chunk to (n + 1) * chunk - 1 form a chunk. From 1 to 2^31 - 1. */
  int64_t chunk;
  /** The share of probabilities to drop, from 0 to under 1; the others are divided by 1 - dropout.
   * Which are dropped depends only on seed, offset, sequence, head, query and key. */
  double dropout;
  uint64_t seed;
  uint64_t offset;
  /** In 8-bit attention, the tokens that share a scale of q or k: a multiple of 64. */
  int64_t scale_block;
  /** A FLASHATTN_PRECISION_*. */
  int64_t precision;
  /** The queries and the keys in a block of block_mask or block_lists, counted from each sequence's
   * first. block_q is 1 or a multiple of 16, and block_k a multiple of 64. */
  int64_t block_q;
  int64_t block_k;
  /** Latent attention: a key's value is its first v_from_k channels, and v, v_scale and v_zero are
   * absent. */
  int64_t v_from_k;

  /** [B, Sq, Hq, D], or [tokens, Hq, D] with cu_q; fp16, bf16, fp32, int8, e4m3 or e5m2. */
  const flashattn_tensor* q;
  /** Optional, with v_from_k: q then has only that many channels, and this has the rest. */
  const flashattn_tensor* q_rotary;
  /** [B, Sk, Hk, D]; [tokens, Hk, D] with cu_k; [pages, page size, Hk, D] with page_table. Of q's
   * type or a quantised one; or fp16 or bf16 under an fp32 q, but not in backward. */
  const flashattn_tensor* k;
  /** As k, with Dv last. */
  const flashattn_tensor* v;
  /** Optional int32 [B + 1]: where each sequence starts in a ragged q. */
  const flashattn_tensor* cu_q;
  /** Optional int32 [B + 1]: where each sequence starts in a ragged k and v. */
  const flashattn_tensor* cu_k;
  /** Optional int32 [B]: how many of each sequence's Sk keys count. */
  const flashattn_tensor* k_len;
  /** Optional int32 [B, M], with k_len: each sequence's pages in order. Only the entries for keys
   * that some query sees have to be valid. */
  const flashattn_tensor* page_table;
  /** Optional fp32 of k's rank, each axis 1 or as long as k's (counted in channels): a quantised u
   * stands for (u - zero) * scale. The defaults are 0 and 1, but an integer type needs a scale. */
  const flashattn_tensor* k_scale;
  const flashattn_tensor* k_zero;
  const flashattn_tensor* v_scale;
  const flashattn_tensor* v_zero;
  /** Optional fp32, in 8-bit attention. */
  const flashattn_tensor* q_scale;
  /** Optional fp32 [Hq]: alibi[h] * |p - j| is subtracted from each score. */
  const flashattn_tensor* alibi;
  /** Optional fp32 [Hq]: the score of one more key that all queries see, and whose value is 0.
   * +infinity takes all the weight. */
  const flashattn_tensor* sinks;
  /** Optional, of q's type or fp32: added to each score after the softcap. It may hold -infinity.
   * An axis of 1 is broadcast. */
  const flashattn_tensor* bias;
  /** Optional bool: whether a query may see a key. An axis of 1 is broadcast. */
  const flashattn_tensor* mask;
  /** Optional bool [B, H, blocks of queries, blocks of keys]: whether the former may see the
   * latter. B may be 1, and H is 1, Hk or Hq. The blocks cover the longest sequence. */
  const flashattn_tensor* block_mask;
  /** Or likewise int32 [B, H, blocks of queries, n]: the blocks of keys that may be seen, in
   * ascending order, and then -1. With cu_q the lists may be packed instead, in memory that is
   * linear in the tokens: [tokens, H, n] if block_q is 1, and otherwise [tokens / block_q + B, H,
   * n], where sequence b's start at row cu_q[b] / block_q + b. Divisions round down. */
  const flashattn_tensor* block_lists;
  /** Optional int32 [B, Sq, n] or [tokens, n]: the only keys that a query sees, in any order. They
   * are distinct keys of its own sequence, as page * page size + offset if k is paged, and
   * otherwise counted from the sequence's first. Negative entries are skipped. Nothing that depends
   * on a key's position may be set. */
  const flashattn_tensor* indices;

  /** Output with q's type and shape, but Dv last. */
  const flashattn_tensor* out;
  /** Optional fp32 output with q's shape less the last axis: ln of the sum of e^score. */
  const flashattn_tensor* lse;
  /** Optional outputs like lse, both or neither: the largest score or sink, and e^(lse - that). */
  const flashattn_tensor* row_max;
  const flashattn_tensor* row_sum;
  /** Optional output of q's type, with lse: e^(score - lse), its sign bit set where dropout drops
   * it. It is 0 where a key is hidden, and past a sequence's ends. */
  const flashattn_tensor* probs;

  /** Optional int32 [B] input, without cu_q: how many of each sequence's Sq queries count. The rows
   * past them may hold anything. They get out = 0, lse = -infinity and gradients of 0. */
  const flashattn_tensor* q_len;
  /** Optional int32 [B, Sq] or [tokens] input: a tree of drafts. A sequence's last Sq keys are its
   * queries' own tokens, and each entry is an earlier one of these, or -1. A query sees the keys
   * before them, its ancestors and itself. As a query and as a key, it stands at Sk - Sq plus its
   * number of ancestors. It needs FLASHATTN_CAUSAL, and no diagonal. There is no backward. */
  const flashattn_tensor* parents;
  /** Optional int32 [B, Hq, Sq, R, 2] input, with R from 1 to FLASHATTN_MAX_RANGES: a query sees
   * the union of its R ranges of keys, each as begin and end. They may overlap, be empty or pass
   * the last key, but no number is negative. A 1 on any of the first three axes is broadcast. */
  const flashattn_tensor* ranges;
  /** Optional int32 [1] input, with FLASHATTN_DROPOUT: added to `offset`, as an unsigned number, at
   * each run. So a graph can draw a new mask each time. */
  const flashattn_tensor* device_offset;
  /** Optional uint8 [prepared_mask_bytes] input, packed and aligned to 16 bytes: what
   * flashattn_prepare_mask has written, on this back end, for the same mask, bias, ranges, offsets
   * and lengths. They are still given. */
  const flashattn_tensor* prepared_mask;
} flashattn_attention_args;

/** Validates a call and describes it without running it. `out` may be NULL, for a packed one. */
FLASHATTN_API int32_t flashattn_attention_plan(flashattn_stream* stream,
                                               const flashattn_attention_args* args,
                                               flashattn_plan* plan, flashattn_error* error);

FLASHATTN_API int32_t flashattn_attention(flashattn_stream* stream,
                                          const flashattn_attention_args* args, void* workspace,
                                          uint64_t workspace_bytes, flashattn_error* error);

/** Validates the inputs of an attention call, and gives the size of its prepared_mask. */
FLASHATTN_API int32_t flashattn_prepare_mask_plan(flashattn_stream* stream,
                                                  const flashattn_attention_args* args,
                                                  flashattn_plan* plan, flashattn_error* error);

/** Reads a call's mask, bias and ranges, and writes its prepared_mask. With that, forward and
 * backward skip their own pass over them, whatever their options and head sizes. It has to be
 * written again when any of them, a length or a number of heads changes. The outputs are ignored.
 */
FLASHATTN_API int32_t flashattn_prepare_mask(flashattn_stream* stream,
                                             const flashattn_attention_args* args, void* workspace,
                                             uint64_t workspace_bytes, flashattn_error* error);

/** Backward: the gradients of attention's inputs, from those of its outputs.
 *
 * Keys and values are dense or ragged, and of q's type. Tokens that are part of no sequence get a
 * gradient of 0. Where lse is too large for fp32 to hold the logarithm of a row's sum beside it,
 * that sum is worked out again. */
typedef struct flashattn_backward_args {
  uint64_t size;
  /** Any of FLASHATTN_DETERMINISTIC, FLASHATTN_BIAS_GRADIENT and FLASHATTN_MERGED_LSE. */
  uint64_t options;
  /** The call that made `out` and `lse`. Both are read here; its other outputs are not touched. */
  const flashattn_attention_args* forward;

  /** As out. */
  const flashattn_tensor* d_out;
  /** Optional, as lse. */
  const flashattn_tensor* d_lse;

  /** Outputs with the types and shapes of q, k and v. */
  const flashattn_tensor* dq;
  const flashattn_tensor* dk;
  const flashattn_tensor* dv;
  /** Optional fp32 [Hq] output, with sinks. */
  const flashattn_tensor* d_sinks;
  /** Optional fp32 output with the shape of bias, summed over its axes of 1. It is 0 where a key is
   * hidden, and past a sequence's ends. */
  const flashattn_tensor* d_bias;
} flashattn_backward_args;

/** Validates a call and describes it without running it. dq, dk and dv may be NULL, for packed
 * ones. */
FLASHATTN_API int32_t flashattn_backward_plan(flashattn_stream* stream,
                                              const flashattn_backward_args* args,
                                              flashattn_plan* plan, flashattn_error* error);

FLASHATTN_API int32_t flashattn_backward(flashattn_stream* stream,
                                         const flashattn_backward_args* args, void* workspace,
                                         uint64_t workspace_bytes, flashattn_error* error);

/** Append: writes new keys and values to a cache, from each sequence's k_len on.
 *
 * With cos and sin it first rotates R channels of the new keys, and of q. It rounds to nearest, and
 * saturates quantised types. A sequence that would pass its capacity, or that has a bad length,
 * page or position, is left out altogether. So is one with a NaN or an infinity for an integer
 * cache; an fp8 cache keeps either as NaN. */
typedef struct flashattn_append_args {
  uint64_t size;
  uint64_t options;
  /** The first rotated channel. */
  int64_t rotary_start;

  /** [B, S, Hk, D], or [tokens, Hk, D] with cu_q; fp16, bf16 or fp32. */
  const flashattn_tensor* k_new;
  /** As k_new, with Dv last. Absent if, and only if, v is. */
  const flashattn_tensor* v_new;
  /** Optional, as k_new but with Hq heads. It is rotated in place. */
  const flashattn_tensor* q;
  /** Or only q's channels from rotary_start on. */
  const flashattn_tensor* q_rotary;
  /** Optional int32 [B + 1]: where each sequence starts in ragged new tokens. */
  const flashattn_tensor* cu_q;
  /** Optional fp32 [positions, R / 2], both or neither, with one of FLASHATTN_ROTARY_*. */
  const flashattn_tensor* cos;
  const flashattn_tensor* sin;
  /** Optional int32 [B, S] or [tokens]. By default a token's position is its place in the cache. */
  const flashattn_tensor* positions;

  /** The cache, as for attention: contiguous or paged, of any type but int32 and bool. */
  const flashattn_tensor* k;
  const flashattn_tensor* v;
  /** int32 [B], which is left as it is, since a model's layers share it. */
  const flashattn_tensor* k_len;
  const flashattn_tensor* page_table;
  /** As for attention. Dynamic scales are outputs, with k's shape but for a last axis of 1; an
   * unsigned type needs a zero point with them. */
  const flashattn_tensor* k_scale;
  const flashattn_tensor* k_zero;
  const flashattn_tensor* v_scale;
  const flashattn_tensor* v_zero;
  /** Optional int32 [B] output: the lengths after the append. */
  const flashattn_tensor* new_k_len;
  /** Optional int32 [B, S] or [tokens], without positions: a tree of drafts, as for attention. A
   * token's position is then k_len plus its number of ancestors. */
  const flashattn_tensor* parents;
} flashattn_append_args;

/** Validates a call and describes it without running it. */
FLASHATTN_API int32_t flashattn_append_plan(flashattn_stream* stream,
                                            const flashattn_append_args* args, flashattn_plan* plan,
                                            flashattn_error* error);

FLASHATTN_API int32_t flashattn_append(flashattn_stream* stream, const flashattn_append_args* args,
                                       void* workspace, uint64_t workspace_bytes,
                                       flashattn_error* error);

/** Quantize: makes the codes and scales of a tensor for 8-bit attention.
 *
 * The numbers that share a scale are divided by it and rounded to nearest. It is their largest
 * magnitude over the type's, or 1 if that is 0 or there are none. For int8 it is NaN if one of them
 * is not finite. Tokens that are part of no sequence are neither read nor written. */
typedef struct flashattn_quantize_args {
  uint64_t size;
  /** FLASHATTN_SCALE_BLOCK or 0. */
  uint64_t options;
  int64_t scale_block;

  /** [B, S, H, D], or [tokens, H, D] with offsets; fp16, bf16 or fp32. */
  const flashattn_tensor* input;
  /** Optional int32 [B + 1], as cu_k. */
  const flashattn_tensor* offsets;
  /** Optional int32 [B], as k_len. */
  const flashattn_tensor* lengths;

  /** Output of the input's shape: int8, e4m3 or e5m2. */
  const flashattn_tensor* codes;
  /** fp32 output, whose shape says what shares a scale: [B, blocks, H, 1] with scale_block, and
   * otherwise [B, 1, H, D] with 1 on any axis. */
  const flashattn_tensor* scale;
  /** Optional fp32 [B, 1, H, D] output: each channel's mean over its sequence, which is then
   * subtracted first. Doing so to keys changes attention's lse, by scale * q * mean, but not out.
   */
  const flashattn_tensor* mean;
} flashattn_quantize_args;

FLASHATTN_API int32_t flashattn_quantize_plan(flashattn_stream* stream,
                                              const flashattn_quantize_args* args,
                                              flashattn_plan* plan, flashattn_error* error);

FLASHATTN_API int32_t flashattn_quantize(flashattn_stream* stream,
                                         const flashattn_quantize_args* args, void* workspace,
                                         uint64_t workspace_bytes, flashattn_error* error);

/* ---- Choosing blocks of keys ----
 *
 * MoBA is three calls: summarize, select, and attention over the lists. */

/** Summarize: reduces each whole block of keys, as stored, to one vector for each head. */
typedef struct flashattn_summarize_args {
  uint64_t size;
  /** 0. */
  uint64_t options;
  /** A multiple of 64. */
  int64_t block_k;

  /** As for attention. */
  const flashattn_tensor* k;
  const flashattn_tensor* cu_k;
  const flashattn_tensor* k_len;
  const flashattn_tensor* page_table;
  const flashattn_tensor* k_scale;
  const flashattn_tensor* k_zero;
  /** Optional int32 [B], with k_len: blocks that were already whole at these lengths are left
   * alone.
   */
  const flashattn_tensor* old_k_len;
  /** Optional fp32 [Hk, block_k, D], to weigh a block's keys with. By default a summary is a mean.
   */
  const flashattn_tensor* weights;

  /** fp32 output of k's shape, counted in channels, but with the token axis divided by block_k and
   * rounded up. A summary lies where its block's last key does, so sequences that share pages share
   * summaries too. */
  const flashattn_tensor* summaries;
} flashattn_summarize_args;

FLASHATTN_API int32_t flashattn_summarize_plan(flashattn_stream* stream,
                                               const flashattn_summarize_args* args,
                                               flashattn_plan* plan, flashattn_error* error);

FLASHATTN_API int32_t flashattn_summarize(flashattn_stream* stream,
                                          const flashattn_summarize_args* args, void* workspace,
                                          uint64_t workspace_bytes, flashattn_error* error);

/** Select: writes the block_lists of a causal attention call.
 *
 * A query's own block holds its position. In each head it takes the best_blocks earlier ones with
 * the largest q * summary, the lower number winning a tie; the first_blocks that begin the
 * sequence; and the newest_blocks that end with its own. It takes none after its own, but all up to
 * it if its sequence has fewer than dense_below keys. A list is the union over the queries and
 * heads that share it. Bad offsets leave all packed lists unspecified. */
typedef struct flashattn_select_args {
  uint64_t size;
  /** 0. */
  uint64_t options;
  int64_t best_blocks;
  int64_t first_blocks;
  /** At least 1. */
  int64_t newest_blocks;
  int64_t dense_below;

  /** The call, with FLASHATTN_CAUSAL and FLASHATTN_BLOCKS. Its block_lists are written, and must be
   * long enough for any choice. Of the rest only q, the lengths, the pages and the diagonal are
   * read.
   */
  const flashattn_attention_args* attention;
  const flashattn_tensor* summaries;
} flashattn_select_args;

FLASHATTN_API int32_t flashattn_select_plan(flashattn_stream* stream,
                                            const flashattn_select_args* args, flashattn_plan* plan,
                                            flashattn_error* error);

FLASHATTN_API int32_t flashattn_select(flashattn_stream* stream, const flashattn_select_args* args,
                                       void* workspace, uint64_t workspace_bytes,
                                       flashattn_error* error);

/* ---- Online softmax ----
 *
 * Over the last axis of scale * scores, in fp32, fp16 or bf16. With FLASHATTN_CAUSAL, row i of the
 * last but one axis sees the columns up to i + diagonal. A row that sees nothing, or only
 * -infinity, has probabilities of 0 and lse = -infinity. */

typedef struct flashattn_softmax_args {
  uint64_t size;
  /** FLASHATTN_CAUSAL, FLASHATTN_SCALE and FLASHATTN_DIAGONAL. */
  uint64_t options;
  /** 1 by default. */
  double scale;
  /** By default the columns less the rows. */
  int64_t diagonal;

  /** [..., columns]. */
  const flashattn_tensor* scores;
  /** Output of the same type and shape. It may be the very view that scores is. */
  const flashattn_tensor* probs;
  /** Optional fp32 [...] output. */
  const flashattn_tensor* lse;
} flashattn_softmax_args;

FLASHATTN_API int32_t flashattn_softmax_plan(flashattn_stream* stream,
                                             const flashattn_softmax_args* args,
                                             flashattn_plan* plan, flashattn_error* error);

FLASHATTN_API int32_t flashattn_softmax(flashattn_stream* stream,
                                        const flashattn_softmax_args* args, void* workspace,
                                        uint64_t workspace_bytes, flashattn_error* error);

/** Extends the rows of a softmax by further columns. */
typedef struct flashattn_softmax_extend_args {
  uint64_t size;
  /** As for softmax. The diagonal counts the old columns too, but hides none of them. */
  uint64_t options;
  double scale;
  int64_t diagonal;

  /** [..., old columns], and fp32 [...]. */
  const flashattn_tensor* old_probs;
  const flashattn_tensor* old_lse;
  /** [..., new columns], of old_probs' type. */
  const flashattn_tensor* scores;
  /** Output [..., old columns + new columns]. To work in place, old_probs may be the view of its
   * first columns, and scores that of the rest. */
  const flashattn_tensor* probs;
  /** Optional fp32 [...] output. It may be the very view that old_lse is. */
  const flashattn_tensor* lse;
} flashattn_softmax_extend_args;

FLASHATTN_API int32_t flashattn_softmax_extend_plan(flashattn_stream* stream,
                                                    const flashattn_softmax_extend_args* args,
                                                    flashattn_plan* plan, flashattn_error* error);

FLASHATTN_API int32_t flashattn_softmax_extend(flashattn_stream* stream,
                                               const flashattn_softmax_extend_args* args,
                                               void* workspace, uint64_t workspace_bytes,
                                               flashattn_error* error);

/** The product of a softmax with values, without storing the softmax. */
typedef struct flashattn_softmax_matmul_args {
  uint64_t size;
  /** As for softmax. */
  uint64_t options;
  double scale;
  int64_t diagonal;

  /** [B, Hq, Sq, Sk]. */
  const flashattn_tensor* scores;
  /** [B, Sk, Hk, Dv]; fp16, bf16 or fp32. */
  const flashattn_tensor* v;
  /** Output [B, Sq, Hq, Dv] of v's type. */
  const flashattn_tensor* out;
  /** Optional fp32 [B, Sq, Hq] output. */
  const flashattn_tensor* lse;
} flashattn_softmax_matmul_args;

FLASHATTN_API int32_t flashattn_softmax_matmul_plan(flashattn_stream* stream,
                                                    const flashattn_softmax_matmul_args* args,
                                                    flashattn_plan* plan, flashattn_error* error);

FLASHATTN_API int32_t flashattn_softmax_matmul(flashattn_stream* stream,
                                               const flashattn_softmax_matmul_args* args,
                                               void* workspace, uint64_t workspace_bytes,
                                               flashattn_error* error);

/** Merges the results of attention over disjoint keys into the result over all of them. A part
 * whose lse is -infinity is left out, whatever its output holds. Those where it is +infinity share
 * all the weight equally. */
typedef struct flashattn_merge_args {
  uint64_t size;
  /** 0. */
  uint64_t options;

  /** [N, ..., Dv]; fp16, bf16 or fp32. */
  const flashattn_tensor* outs;
  /** fp32 [N, ...]. */
  const flashattn_tensor* lses;
  /** Output [..., Dv] of outs' type. It may be the very view that one of the parts is. */
  const flashattn_tensor* out;
  /** Optional fp32 [...] output; likewise. */
  const flashattn_tensor* lse;
} flashattn_merge_args;

FLASHATTN_API int32_t flashattn_merge_plan(flashattn_stream* stream,
                                           const flashattn_merge_args* args, flashattn_plan* plan,
                                           flashattn_error* error);

FLASHATTN_API int32_t flashattn_merge(flashattn_stream* stream, const flashattn_merge_args* args,
                                      void* workspace, uint64_t workspace_bytes,
                                      flashattn_error* error);

#ifdef __cplusplus
}
#endif

#endif
