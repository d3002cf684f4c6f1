#include "core/stream.h"

#include <memory>
#include <string>

#include "core/backends.h"

namespace flashattn {
namespace {

std::string explain(Fault fault, int sequence) {
  const std::string which = " for sequence " + std::to_string(sequence);
  const std::string offsets = " has bad offsets" + which + "; expected 0 <= start <= end <= ";
  switch (fault) {
    case Fault::kCuQ:
      return "cu_q" + offsets + "the tokens";
    case Fault::kCuK:
      return "cu_k" + offsets + "the tokens";
    case Fault::kQLen:
      return "q_len is out of range" + which + "; expected 0 up to the tokens of q";
    case Fault::kKNew:
    case Fault::kVNew:
      return (fault == Fault::kKNew ? "k_new" : "v_new") + (" has a NaN or an infinity" + which) +
             "; expected finite numbers, as the cache holds integers";
    case Fault::kPageTable:
      return "page_table has a bad page" + which + "; expected 0 <= page < the pages of k";
    case Fault::kCapacity:
      return "k_len plus the new tokens passes the capacity of k" + which;
    case Fault::kPositions:
      return "positions (by default, places in the cache) are out of range" + which +
             "; expected rows of cos and sin";
    case Fault::kTooLong:
      return "bias, mask, ranges or probs is too short, or block_mask, block_lists or a scale has "
             "too few blocks," +
             which + "; expected room for all of its queries and keys";
    case Fault::kOffsets:
      return "offsets are bad" + which + "; expected 0 <= start <= end <= the tokens";
    case Fault::kLengths:
      return "lengths is out of range" + which + "; expected 0 up to the tokens of input";
    case Fault::kBlockLists:
      return "block_lists is out of order" + which +
             ", whose results are unspecified; expected ascending blocks, and then only -1";
    case Fault::kOldKLen:
      return "old_k_len is out of range" + which + "; expected 0 up to k_len";
    case Fault::kParents:
      return "parents is not a tree" + which +
             "; expected an earlier token of its own, or -1, in each entry, and a key for each";
    case Fault::kRanges:
      return "ranges has a negative number" + which +
             ", so that query saw no keys; expected 0 or more for each begin and end";
    case Fault::kIndices:
      return "indices has a bad entry" + which +
             ", so that query saw no keys; expected a slot of k's pages, or without pages a key "
             "below the sequence's length";
    default:
      return "k_len is out of range" + which + "; expected 0 up to the capacity of k";
  }
}

}  // namespace

flashattn_stream* open_stream(int32_t backend, int32_t device_id, bool borrowed, void* handle) {
  const Device device = probe_backend(backend, device_id);
  FA_REQUIRE(device != kCpu || handle == nullptr, "handle is set, but the CPU has no streams");
  auto stream =
      std::make_unique<flashattn_stream>(flashattn_stream{loaded_backend(backend), device, {}});
  stream->queue.device = device_id;
  stream->queue.borrowed = borrowed;
  stream->queue.handle = handle;
  stream->backend.open(stream->queue);
  return stream.release();
}

void close_stream(flashattn_stream* stream) {
  Error pending{};
  pending.status = guarded(&pending.cause, [stream] {
    if (stream->device != kCpu) stream->backend.refuse_during_capture(stream->queue, "close");
    stream->backend.wait(stream->queue);
    report_faults(*stream);
  });
  if (pending.status == FLASHATTN_INVALID_STATE) throw Error(pending);
  const std::unique_ptr<flashattn_stream> owner(stream);
  stream->backend.close(stream->queue);
  if (pending.status != FLASHATTN_OK) throw Error(pending);
}

void report_faults(flashattn_stream& stream) {
  std::string message;
  bool left_out = false;
  for (int kind = 0; kind < static_cast<int>(Fault::kCount); ++kind) {
    const int raised = stream.queue.faults->sequence[kind];
    if (raised == 0) continue;
    stream.queue.faults->sequence[kind] = 0;
    const auto fault = static_cast<Fault>(kind);
    message += (message.empty() ? "" : " ") + explain(fault, raised - 1) + ".";
    left_out |= fault != Fault::kBlockLists && fault != Fault::kIndices && fault != Fault::kRanges;
  }
  if (!message.empty()) {
    fail(FLASHATTN_INVALID_DATA, "%s%s", message.c_str(),
         left_out ? " Such a sequence was treated as empty, or left out of its append." : "");
  }
}

}  // namespace flashattn
