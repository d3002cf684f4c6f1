#include "core/cache.h"

#include "common/error.h"
#include "core/arguments.h"

namespace flashattn {
namespace {

// Checks the scales or zero points of `stored`.
Rows read_factors(const Tensor& t, const Tensor& stored, Device device) {
  if (!t) return {};
  FA_REQUIRE(stored, "%s is set, but %s is missing", t.name(), stored.name());
  FA_REQUIRE(is_quantised(stored.type()),
             "%s is set, but %s has type %s; expected it only with a quantised type", t.name(),
             stored.name(), name_of(stored.type()));
  FA_REQUIRE(stored.type() != Type::kMla656,
             "%s is set, but %s has type mla656; expected none, as its tokens hold their scales",
             t.name(), stored.name());
  t.require_on(device);
  t.require_type(Type::kFp32);
  const auto full = shape_ending_in(stored, stored.size(-1) * channels_per_element(stored.type()));
  bool broadcasts = t.rank() == stored.rank();
  for (int axis = 0; broadcasts && axis < t.rank(); ++axis) {
    broadcasts = t.size(axis) == 1 || t.size(axis) == full[axis];
  }
  if (!broadcasts) t.require_shape(stored.rank(), full.data(), "or 1 on any of these axes");
  return t.rows(stored.rank() == 4);
}

int count_channels(const Tensor& t) {
  if (t.type() == Type::kMla656) {
    t.require_shape(t.rank(), shape_ending_in(t, Mla656::kBytes).data(),
                    "with the bytes of an mla656 token");
    return Mla656::kChannels;
  }
  const int packed = channels_per_element(t.type());
  return packed *
         bounded(t, -1, packed == 1 ? "head size" : "head size in bytes", 1, kMaxHeadSize / packed);
}

Cache::Side read_side(const StoredTensors& side, Device device) {
  const Tensor& t = side.stored;
  Cache::Side result{};
  if (t) {
    t.require_on(device);
    FA_REQUIRE(is_floating(t.type()) || is_quantised(t.type()),
               "%s has type %s; expected fp16, bf16, fp32 or a quantised type", t.name(),
               name_of(t.type()));
    result.channels = count_channels(t);
    result.rows = t.rows(t.rank() == 4);
  }
  result.quantisation = {read_factors(side.scale, t, device), read_factors(side.zero, t, device)};
  return result;
}

// These two fill in where the tokens lie, and return the number of sequences.

int read_unpaged(const CacheTensors& in, Device device, Cache& cache) {
  const int batch = count_sequences(in.k.stored, in.cu_k, device);
  FA_REQUIRE(!in.k_len || !in.cu_k, "k_len and cu_k are both set; expected one of them at most");
  cache.tokens = bounded(in.k.stored, -3, "number of tokens", 0, kMaxTokens);
  cache.cu_k = in.cu_k.vector<const int32_t>();
  return batch;
}

int read_paged(const CacheTensors& in, Device device, Cache& cache) {
  const Tensor& k = in.k.stored;
  const Tensor& table = in.page_table;
  FA_REQUIRE(!in.cu_k, "page_table and cu_k are both set; expected one of them at most");
  FA_REQUIRE(in.k_len, "k_len is missing; expected it with page_table");
  k.require_rank(4, "[pages, page size, heads, head size], since there is a page_table");
  table.require_on(device);
  table.require_type(Type::kInt32);
  table.require_rank(2, "[batch, pages of a sequence]");
  cache.pages = {table.matrix<const int32_t>(), bounded(k, 1, "page size", 1, kMaxTokens),
                 bounded(k, 0, "number of pages", 0, kMaxTokens)};
  const int64_t columns = lesser<int64_t>(table.size(1), kMaxTokens);
  cache.tokens = static_cast<int>(lesser<int64_t>(columns * cache.pages.size, kMaxTokens));
  return bounded(table, 0, "batch", 0, kMaxTokens);
}

}  // namespace

void assign_cache(const Cache& cache, Attention& a) {
  a.k = cache.k.rows;
  a.v = cache.v.rows;
  a.k_quantisation = cache.k.quantisation;
  a.v_quantisation = cache.v.quantisation;
  a.cu_k = cache.cu_k;
  a.k_len = cache.k_len;
  a.pages = cache.pages;
  a.k_tokens = cache.tokens;
  a.k_heads = cache.heads;
  a.value_size = cache.v.channels;
}

void refuse_mla656(const Tensor& t, const char* use) {
  FA_REQUIRE(t.type() != Type::kMla656, "%s has type mla656; expected another type for %s",
             t.name(), use);
}

void StoredTensors::require_channels(int channels, const char* why) const {
  if (stored.type() == Type::kMla656) {
    FA_REQUIRE(channels == Mla656::kChannels,
               "%s has type mla656, and so %d channels; expected a head size of %d, %s",
               stored.name(), Mla656::kChannels, channels, why);
    return;
  }
  const int packed = channels_per_element(stored.type());
  FA_REQUIRE(packed == 1 || stored.size(-1) * packed == channels,
             "%s has shape %s and two channels in each byte; expected a head size of %d, %s",
             stored.name(), stored.shape_text().c_str(), channels, why);
  stored.require_shape(stored.rank(), shape_ending_in(stored, channels / packed).data(), why);
}

void StoredTensors::require_scale_for_integers() const {
  FA_REQUIRE(scale || !stored || !is_quantised_integer(stored.type()),
             "%s is missing; expected it, as %s has type %s", scale.name(), stored.name(),
             name_of(stored.type()));
}

Cache CacheTensors::read(Device device, int batch, const char* batch_source) const {
  k.stored.require_present();
  Cache cache{};
  cache.batch = (page_table ? read_paged : read_unpaged)(*this, device, cache);
  const Tensor& counted = page_table ? page_table : cu_k ? cu_k : k.stored;
  FA_REQUIRE(batch_source == nullptr || cache.batch == batch,
             "%s has a batch of %d sequences; expected %d, as %s has", counted.name(), cache.batch,
             batch, batch_source);
  check_vector(k_len, device, Type::kInt32, cache.batch, "a length for each sequence");
  cache.k_len = k_len.vector<const int32_t>();
  cache.heads = bounded(k.stored, -2, "number of heads", 1, kMaxHeads);
  if (v.stored) {
    refuse_mla656(v.stored, "values");
    FA_REQUIRE(k.stored.type() != Type::kMla656,
               "v is set, but k has type mla656; expected none, as k holds the values too");
    v.stored.require_rank(k.stored.rank(), "that of k");
    v.stored.require_shape(k.stored.rank(), shape_ending_in(k.stored, v.stored.size(-1)).data(),
                           "as k but for the head size");
  }
  cache.k = read_side(k, device);
  cache.v = read_side(v, device);
  if (reads_scales) {
    k.require_scale_for_integers();
    v.require_scale_for_integers();
  }
  return cache;
}

CacheTensors CacheTensors::without_scales() const {
  CacheTensors rest = *this;
  rest.k.scale = {k.scale.name(), nullptr};
  rest.v.scale = {v.scale.name(), nullptr};
  rest.reads_scales = false;
  return rest;
}

void CacheTensors::require_apart_from(const Tensor& output) const {
  output.require_apart_from(
      {&k.stored, &v.stored, &k.scale, &v.scale, &k.zero, &v.zero, &cu_k, &k_len, &page_table});
}

}  // namespace flashattn
