// What a call asks of a kernel, beyond plain attention of 16-bit tensors. Each kernel lists the
// features that it accepts, so a new one is refused until some kernel has learned it.
#pragma once

#include <initializer_list>
#include <type_traits>
#include <utility>

#include "common/backward.h"
#include "common/error.h"
#include "common/softmax.h"

namespace flashattn {

enum class Feature {
  kFp32,
  kEightBitQuery,
  kQuantisedCache,
  kPages,
  kLengths,
  kBand,
  kSinks,
  kSoftcap,
  kAlibi,
  kBias,
  kMask,
  kRanges,
  kDropout,
  kBlocks,
  kValuesFromKeys,
  kRotaryQuery,
  kIndices,
  kTree,
  kCentredKeys,
  kStatistics,
  kProbs,
  kBatchInvariant,
  kDeterministic,
  kBiasGradient,
  kCount
};

class Features {
 public:
  constexpr Features() = default;
  constexpr Features(std::initializer_list<Feature> features) {
    for (const Feature feature : features) bits_ |= uint64_t{1} << static_cast<int>(feature);
  }

  constexpr explicit operator bool() const { return bits_ != 0; }
  constexpr Features operator+(Features other) const { return Features(bits_ | other.bits_); }
  constexpr Features operator-(Features other) const { return Features(bits_ & ~other.bits_); }
  constexpr Features operator+(Feature other) const { return *this + Features{other}; }
  constexpr Features operator-(Feature other) const { return *this - Features{other}; }

  // Of a set that is not empty.
  Feature first() const { return static_cast<Feature>(__builtin_ctzll(bits_)); }

 private:
  constexpr explicit Features(uint64_t bits) : bits_(bits) {}

  uint64_t bits_ = 0;
};

// Sets that many kernels accept. They stay as they are: a new feature goes into the list of each
// kernel that computes it.
inline constexpr Features kBasicFeatures{Feature::kLengths,    Feature::kBand,
                                         Feature::kSinks,      Feature::kValuesFromKeys,
                                         Feature::kStatistics, Feature::kBatchInvariant};
inline constexpr Features kScoreFeatures{Feature::kSoftcap, Feature::kAlibi, Feature::kBias,
                                         Feature::kMask, Feature::kBlocks};
inline constexpr Features kCacheFeatures{Feature::kQuantisedCache, Feature::kPages};
inline constexpr Features kLatentFeatures{Feature::kRotaryQuery, Feature::kIndices};

struct FeatureRule {
  Feature feature;
  const char* clause;  // says that a call has it
  bool (*is_in)(const Attention& a);
};

#define FA_RULE(name, clause, condition)                                                         \
  FeatureRule {                                                                                  \
    Feature::name, clause,                                                                       \
        []([[maybe_unused]] const Attention& a) -> bool { return static_cast<bool>(condition); } \
  }
// In the order of Feature. `precision` and `shared_prefix` are none: a kernel may ignore them.
inline constexpr FeatureRule kFeatureRules[] = {
    FA_RULE(kFp32, "the type is fp32", a.q.type == Type::kFp32),
    FA_RULE(kEightBitQuery, "q has 8 bits", is_quantised(a.q.type)),
    FA_RULE(kQuantisedCache, "k or v is quantised",
            is_quantised(a.k.type) || is_quantised(a.v.type)),
    FA_RULE(kPages, "the cache is paged", a.pages),
    FA_RULE(kLengths, "offsets or lengths are set", a.has_lengths()),
    FA_RULE(kBand, "causal, a window or a chunk is set", a.is_banded()),
    FA_RULE(kSinks, "sinks is set", a.sinks),
    FA_RULE(kSoftcap, "softcap is set", a.softcap > 0),
    FA_RULE(kAlibi, "alibi is set", a.alibi),
    FA_RULE(kBias, "bias is set", a.bias.data != nullptr),
    FA_RULE(kMask, "mask is set", a.mask.data != nullptr),
    FA_RULE(kRanges, "ranges is set", a.ranges),
    FA_RULE(kDropout, "dropout is set", a.dropout),
    FA_RULE(kBlocks, "only some blocks are kept", a.kept),
    FA_RULE(kValuesFromKeys, "v_from_k is set", a.values_from_keys),
    FA_RULE(kRotaryQuery, "q_rotary is set", a.q_rotary.data != nullptr),
    FA_RULE(kIndices, "indices is set", a.indices),
    FA_RULE(kTree, "parents is set", a.parents),
    FA_RULE(kCentredKeys, "the keys are centred", a.key_means.data != nullptr),
    FA_RULE(kStatistics, "row_max and row_sum are set", a.row_max.data != nullptr),
    FA_RULE(kProbs, "probs is set", a.probs.data != nullptr),
    FA_RULE(kBatchInvariant, "batch_invariant is set", a.batch_invariant),
    FA_RULE(kDeterministic, "deterministic is set", false),  // these two are backward's
    FA_RULE(kBiasGradient, "d_bias is set", false),
};
#undef FA_RULE

static_assert(
    [] {
      int count = 0;
      for (const FeatureRule& rule : kFeatureRules)
        count += static_cast<int>(rule.feature) == count;
      return count == static_cast<int>(Feature::kCount);
    }(),
    "Each Feature needs a rule, in its place");

// Counts a struct's members by the initialisers that it takes.
struct AnyMember {
  template <class T>
  operator T() const;
};
template <class Struct, class Indices, class = void>
struct HasMembers : std::false_type {};
template <class Struct, size_t... kIndex>
struct HasMembers<Struct, std::index_sequence<kIndex...>,
                  std::void_t<decltype(Struct{(void(kIndex), AnyMember{})...})>> : std::true_type {
};
template <class Struct, int kCount>
inline constexpr bool kHasExactly =
    HasMembers<Struct, std::make_index_sequence<kCount>>::value &&
    !HasMembers<Struct, std::make_index_sequence<kCount + 1>>::value;

static_assert(kHasExactly<Attention, 53> && kHasExactly<Backward, 11>,
              "If a new member is an option, it needs a Feature. Then raise these counts");

inline const char* clause_of(Feature feature) {
  return kFeatureRules[static_cast<int>(feature)].clause;
}

inline Features features_of(const Attention& a) {
  Features features;
  for (const FeatureRule& rule : kFeatureRules) {
    if (rule.is_in(a)) features = features + rule.feature;
  }
  return features;
}

inline Features features_of(const Backward& call) {
  Features features = features_of(call.a);
  if (call.deterministic) features = features + Feature::kDeterministic;
  if (call.d_bias) features = features + Feature::kBiasGradient;
  return features;
}

inline Features features_of(const SoftmaxMatmul& call) {
  return call.v.type == Type::kFp32 ? Features{Feature::kFp32} : Features{};
}

// Refuses a call that has features beyond those that a back end's most general kernel accepts.
inline void require_accepted(Features features, Features accepted) {
  const Features rest = features - accepted;
  FA_REQUIRE(!rest, "%s, which no kernel of this back end takes in such a call",
             clause_of(rest.first()));
}

}  // namespace flashattn
