// Quantizes keys and values, and scatters them into their pages.
#pragma once

#include "core/threads.h"
#include "kv/encoders.h"
#include "kv/page.h"

namespace vk::VK_TIER {

constexpr int kMostParameters = 4;  // of a key and its value

// Returns the vector's codes: in `packed`, or where they already are if it is stored as it is.
template <class Codec>
const uint8_t* codes_of(const uint16_t* vector, const Encoding& e, uint8_t* packed) {
  if constexpr (Codec::kBits == 16) {
    return reinterpret_cast<const uint8_t*>(vector);
  } else {
    load_vector(e.x, round_up(e.dim, kLanes), vector, e.dim, e.cache.dtype);
    encode(Codec{}, e);
    pack_codes<Codec::kBits>(packed, e.codes, e.dim);
    return packed;
  }
}

template <class Args>
bool slots_are_in_pages(const Args& a) {
  for (int64_t t = 0; t < a.tokens; ++t)
    if (a.slots[t] < -1 || a.slots[t] >= a.num_blocks * a.block_size) return false;
  return true;
}

inline int64_t kv_write(const KvWriteArgs& a, int threads) {
  if (!slots_are_in_pages(a)) return kBadIndex;
  const int64_t dim = a.head_dim, padded = round_up(dim, kLanes);
  const PageShape shape(a.block_size, dim, key_shape(a), value_shape(a));
  const auto encoder = [](auto codec) { return &codes_of<decltype(codec)>; };
  const auto encode_key = with_key_codec(a, encoder), encode_value = with_value_codec(a, encoder);
  Scratch scratch;
  const auto floats = scratch.take_per_thread<float>(2 * padded, threads);
  const auto codes = scratch.take_per_thread<uint32_t>(padded, threads);
  const auto packed = scratch.take_per_thread<uint8_t>(2 * padded, threads);
  if (!scratch.ok()) return kNoMemory;

  // Split by head, and into runs: neighbouring tokens share the cache lines of a key page.
  constexpr int64_t kRun = 32;
  const int64_t runs = ceil_div(a.tokens, kRun);
  parallel_for(
      a.kv_heads * runs, 2 * min(kRun, a.tokens) * dim, threads, [&](int64_t task, int thread) {
        const int64_t head = task / runs, first = task % runs * kRun;
        Bf16 parameters[kMostParameters] = {};
        const auto encoding = [&](float scale, Bf16* own) {
          return Encoding{a,  dim, scale, floats[thread], floats[thread] + padded, codes[thread],
                          own};
        };
        const Encoding keys = encoding(a.key_scale, parameters);
        const Encoding values = encoding(a.value_scale, parameters + key_shape(a).parameters);
        for (int64_t t = first; t < min(first + kRun, a.tokens); ++t) {
          if (a.slots[t] < 0) continue;
          const auto* key = static_cast<const uint16_t*>(a.key) + t * a.key_stride + head * dim;
          const auto* value =
              static_cast<const uint16_t*>(a.value) + t * a.value_stride + head * dim;
          const Token token{encode_key(key, keys, packed[thread]),
                            encode_value(value, values, packed[thread] + padded),
                            reinterpret_cast<uint8_t*>(parameters), shape.unit, kParameterBytes};
          shape.put(shape.page(a, a.slots[t] / a.block_size, head), a.slots[t] % a.block_size,
                    token, shape);
        }
      });
  return kOk;
}

inline int64_t latent_write(const LatentWriteArgs& a, int threads) {
  if (!slots_are_in_pages(a)) return kBadIndex;
  const int64_t dim = a.head_dim, padded = round_up(dim, kLanes);
  const PageShape shape(a.block_size, dim, key_shape(a), CodecShape{});
  const auto encode =
      with_element_codec(a.key_codec, [](auto codec) { return &codes_of<decltype(codec)>; });
  Scratch scratch;
  const auto floats = scratch.take_per_thread<float>(padded, threads);
  const auto codes = scratch.take_per_thread<uint32_t>(padded, threads);
  const auto packed = scratch.take_per_thread<uint8_t>(padded, threads);
  if (!scratch.ok()) return kNoMemory;

  parallel_for(a.tokens, dim, threads, [&](int64_t t, int thread) {
    if (a.slots[t] < 0) return;
    const float scale = a.key_scale;
    const Encoding e{a, dim, scale, floats[thread], nullptr, codes[thread], nullptr};
    const uint8_t* key =
        encode(static_cast<const uint16_t*>(a.latent) + t * a.latent_stride, e, packed[thread]);
    shape.put(shape.page(a, a.slots[t] / a.block_size, 0), a.slots[t] % a.block_size,
              Token{key, key, key, shape.unit, kParameterBytes}, shape);
  });
  return kOk;
}

}  // namespace vk::VK_TIER
