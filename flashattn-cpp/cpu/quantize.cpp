// The quantiser's parallel passes over its input.
#include <algorithm>
#include <mutex>

#include "cpu/backend.h"
#include "cpu/operations.h"
#include "cpu/processor.h"
#include "cpu/thread_pool.h"

namespace flashattn::cpu {
namespace {

// One task: some tens of microseconds, enough to be worth waking a thread.
constexpr double kTaskNumbers = 1 << 16;
constexpr int kMostParts = 64;  // of one head of a sequence

using Channels = float[kMaxHeadSize];

// Some tokens of one head of a sequence.
struct Piece {
  int batch;
  int index;  // within the sequence
  int head;
  Range tokens;
};

class Quantizer {
 public:
  explicit Quantizer(const Quantize& z)
      : z_(z),
        simd_(kernels()),
        numbers_(static_cast<double>(z.offsets ? 1 : z.batch) * z.tokens * z.heads * z.channels) {}

  void write_means() const {
    for_each_piece(1, 0, [&](const Piece& piece) {
      double sums[kMaxHeadSize] = {};
      Channels row;
      for (int token = piece.tokens.begin; token < piece.tokens.end; ++token) {
        simd_.read(row_in(z_.input, piece, token), row);
        for (int c = 0; c < z_.channels; ++c) sums[c] += row[c];
      }
      for (int c = 0; c < z_.channels; ++c) {
        factor_of(z_.means, piece.batch, 0, piece.head, c) =
            static_cast<float>(sums[c] / greater(piece.tokens.size(), 1));
      }
    });
  }

  // A block is still in the cache when it is read again.
  void quantize_blocks() const {
    for_each_piece(z_.scale_blocks, z_.block, [&](const Piece& piece) {
      Channels amax = {};
      measure(piece, amax);
      factor_of(z_.scales, piece.batch, piece.index, piece.head, 0) =
          scale_for(z_.codes.type, *std::max_element(amax, amax + z_.channels));
      encode(piece);
    });
  }

  // Between the passes, the scales hold the amax.
  void quantize_sequences() const {
    const auto parts = static_cast<int>(
        clamped<double>(numbers_ / kTaskNumbers / z_.batch / z_.heads, 1, kMostParts));
    for_each_scale([](float& scale) { scale = 0; });
    std::mutex mutex;
    for_each_piece(parts, 0, [&](const Piece& piece) {
      Channels amax = {};
      measure(piece, amax);
      const std::lock_guard<std::mutex> lock(mutex);
      for (int c = 0; c < z_.channels; ++c) {
        float& shared = factor_of(z_.scales, piece.batch, 0, piece.head, c);
        shared = greater(shared, amax[c]);
      }
    });
    for_each_scale([&](float& scale) { scale = scale_for(z_.codes.type, scale); });
    for_each_piece(parts, 0, [&](const Piece& piece) { encode(piece); });
  }

 private:
  // Cuts each head of each sequence into `count` pieces of `size` tokens, or evenly if that is 0.
  template <class Body>
  void for_each_piece(int count, int size, const Body& body) const {
    const int64_t pieces = int64_t{z_.batch} * count * z_.heads;
    if (pieces == 0) {
      for (int b = 0; b < z_.batch; ++b) read_tokens(z_, b);  // for its faults
      return;
    }
    const double tasks = greater(numbers_ / kTaskNumbers, 1.0);
    const auto drawn = static_cast<int64_t>(greater(static_cast<double>(pieces) / tasks, 1.0));
    Tickets tickets;
    run_together(static_cast<int>(lesser<double>(tasks, threads())), [&](int /*seat*/) {
      for (int64_t first = tickets.draw(drawn); first < pieces; first = tickets.draw(drawn)) {
        for (int64_t i = first; i < lesser(first + drawn, pieces); ++i) {
          const auto b = static_cast<int>(i / z_.heads / count);
          const auto index = static_cast<int>(i / z_.heads % count);
          const Range tokens = read_tokens(z_, b);
          body(Piece{b, index, static_cast<int>(i % z_.heads),
                     piece_of(tokens, index, size != 0 ? size : ceil_div(tokens.size(), count))});
        }
      }
    });
  }

  template <class Body>
  void for_each_scale(const Body& body) const {
    for (int b = 0; b < z_.scale_batch; ++b) {
      for (int head = 0; head < z_.scale_heads; ++head) {
        for (int c = 0; c < z_.scale_channels; ++c) body(factor_of(z_.scales, b, 0, head, c));
      }
    }
  }

  static Range piece_of(Range tokens, int64_t index, int size) {
    const auto start = [&](int64_t i) {
      return static_cast<int>(lesser<int64_t>(tokens.begin + i * size, tokens.end));
    };
    return {start(index), start(index + 1)};
  }

  Slice row_in(const Rows& t, const Piece& piece, int token) const {
    return row_of(t, piece.batch, token, piece.head, z_.channels);
  }

  void read_means(const Piece& piece, Channels& means) const {
    for (int c = 0; c < z_.channels && z_.means.data != nullptr; ++c) {
      means[c] = factor_of(z_.means, piece.batch, 0, piece.head, c);
    }
  }

  void measure(const Piece& piece, Channels& amax) const {
    Channels means = {};
    read_means(piece, means);
    const float magnitude_of_nan = is_quantised_integer(z_.codes.type) ? kInfinity : 0;
    for (int token = piece.tokens.begin; token < piece.tokens.end; ++token) {
      simd_.measure(row_in(z_.input, piece, token), means, magnitude_of_nan, amax);
    }
  }

  void encode(const Piece& piece) const {
    Channels means = {};
    Channels factors = {};
    read_means(piece, means);
    for (int c = 0; c < z_.channels; ++c) {
      factors[c] = 1 / factor_of(z_.scales, piece.batch, piece.index, piece.head, c);
    }
    for (int token = piece.tokens.begin; token < piece.tokens.end; ++token) {
      simd_.encode(row_in(z_.input, piece, token), means, factors, row_in(z_.codes, piece, token));
    }
  }

  const Quantize& z_;
  const Kernels& simd_;
  double numbers_;
};

}  // namespace

void plan_quantize(const Queue& /*queue*/, const Quantize& z, flashattn_plan& plan) {
  add_kernel(plan, {FLASHATTN_KERNEL_QUANTIZE});
  describe(plan, "cpu %s quantize %s to %s", instruction_set(), name_of(z.input.type),
           name_of(z.codes.type));
}

void quantize(const Queue& /*queue*/, const Quantize& z, Workspace /*workspace*/) {
  const Quantizer quantizer(z);
  if (z.means.data != nullptr) quantizer.write_means();
  if (z.block != 0) {
    quantizer.quantize_blocks();
  } else {
    quantizer.quantize_sequences();
  }
}

}  // namespace flashattn::cpu
