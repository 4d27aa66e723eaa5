// The codecs of the KV cache: how attention reads them. reference/formats/kv_codecs.py defines
// them.
//
// Keys are read across tokens: fetch() takes kGroup dimensions of kLanes tokens from kRows rows of
// the transposed page, and pick() decodes one of those dimensions. Values are read along one token.
// What either returns is still to be multiplied by kGain and the layer's scale. A codec with
// kPaired is faster through decode_pairs(), which reads two consecutive vectors at a time.
//
// A codec with kIntegral is multiplied as integers instead. Each 16-bit word of its bytes has
// several codes, and field() leaves one of them in every word, as an unsigned byte.
#pragma once

#include "kv/page.h"

namespace vk::VK_TIER {

// Codes of whole bytes, which Self::decode reads from consecutive addresses.
template <class Self, int kWidth>
struct ElementCodec {
  static constexpr int kBits = kWidth, kParameters = 0, kGroup = 1, kRows = 1, kUnit = kBits / 8;
  static constexpr float kGain = 1;
  static constexpr bool kPaired = false, kIntegral = false;
  static VK_INLINE f32v fetch(const uint8_t* at, int64_t) { return Self::decode(at); }
  static VK_INLINE f32v pick(f32v group, int, const float*) { return group; }
  static VK_INLINE f32v along(const uint8_t* codes, int64_t first) {
    return Self::decode(codes + first * (kBits / 8));
  }
};

template <class T>
struct Plain : ElementCodec<Plain<T>, 16> {
  static VK_INLINE f32v decode(const uint8_t* p) { return load(reinterpret_cast<const T*>(p)); }
};

// Self::as_fp16 takes codes that are sign-extended to words.
template <class Self>
struct Fp8Codec : ElementCodec<Self, 8> {
  static VK_INLINE f32v decode(const uint8_t* p) {
    return from_fp16(Self::as_fp16(load_signed_bytes(p)));
  }

#ifdef VK_FP16_THROUGH_MEMORY
  static constexpr bool kPaired = true;

  // Calls use(i, vectors[C]) for i in begin..end. `codes` is moved to each i in turn.
  // They pass through memory as fp16, written several turns early so that no turn waits for that.
  template <int C, class Codes, class Use>
  static VK_INLINE void decode_pairs(uint64_t begin, uint64_t end, Codes codes, Use use) {
    constexpr uint64_t kLag = 4, kRing = 2 * kLag;
    u16w ring[kRing][C / 2];
    const auto put = [&](uint64_t i) __attribute__((always_inline)) {
      codes.move_to(i);
      VK_UNROLL
      for (int c = 0; c < C; c += 2)
        ring[i % kRing][c / 2] = Self::as_fp16(load_signed_bytes_as_words(codes.vector(c)));
    };
    const auto take = [&](uint64_t i) __attribute__((always_inline)) {
      in_memory(ring);
      f32v vectors[C];
      load_fp16(vectors, ring[i % kRing]);
      use(i, vectors);
    };
    uint64_t i = begin;
    const uint64_t ready = min(begin + kLag, end);
#pragma GCC unroll 1
    for (uint64_t early = begin; early < ready; ++early) put(early);
#pragma GCC unroll 1
    for (; i + kLag < end; ++i) put(i + kLag), take(i);
#pragma GCC unroll 1
    for (; i < end; ++i) take(i);
  }
#endif
};

struct E5M2 : Fp8Codec<E5M2> {
  static constexpr int kMantissa = 2, kBias = 15;
  static constexpr float kLargest = 57344;

  template <class Words>
  static VK_INLINE Words as_fp16(Words codes) {
    return codes << 8;
  }
};

struct E4M3 : Fp8Codec<E4M3> {
  static constexpr int kMantissa = 3, kBias = 7;
  static constexpr float kLargest = 448;
  static constexpr float kGain = 256;  // a code is read as fp16, whose exponent bias is 8 more

  // The shift leaves a copy of the sign in fp16's top exponent bit. Adding one to the code carries
  // into that bit only for NaN, so the XOR clears it for numbers and sets it for NaN.
  template <class Words>
  static VK_INLINE Words as_fp16(Words codes) {
    const Words half = codes << 7;
    return half ^ ((half + 0x80) & 0x4000);
  }
};

// For keys. The parameter multiplies a token's score.
struct Rotated3 {
  static constexpr int kBits = 3, kParameters = 1, kGroup = 8, kRows = 3, kUnit = 1;
  static constexpr float kGain = 1;
  static constexpr bool kPaired = false, kIntegral = false;

  static VK_INLINE u32v fetch(const uint8_t* at, int64_t stride) {
    u32v codes = {};
    VK_UNROLL
    for (int row = 0; row < kRows; ++row) codes |= load_bytes(at + row * stride) << 8 * row;
    return codes;
  }

  static VK_INLINE f32v pick(u32v group, int i, const float* centroids) {
    return look_up<kBits>(centroids, group >> i * kBits);
  }
};

template <int kWidth>
struct IntegralCodec {
  static constexpr int kBits = kWidth, kUnit = 4;
  static constexpr bool kIntegral = true;

  static VK_INLINE u32v field(u32v words, int i, const void*) {
    const u16w shifted = (u16w)words >> i * kBits;
    return (u32v)((i + 1) * kBits == 16 ? shifted : shifted & uint16_t{(1 << kBits) - 1});
  }
};

// As Rotated3. Its centroids are whole multiples of a 127th of the largest.
struct Rotated4 : IntegralCodec<4> {
  static constexpr int kParameters = 1, kZero = 128;
  static constexpr float kGain = 1;

  // Fills a vector with the multiples plus kZero, and returns that 127th.
  static float tabulate(uint8_t* levels, const float* centroids) {
    const float unit = centroids[15] / 127;
    for (unsigned i = 0; i < sizeof(u32v); ++i) levels[i] = centroids[i % 16] / unit + kZero + 0.5f;
    return unit;
  }

  static VK_INLINE u32v field(u32v words, int i, const void* levels) {
    const u32v bytes = look_up_bytes(read<u32v>(levels), words >> i % 2 * kBits & 0x0F0F0F0F);
    return IntegralCodec<8>::field(bytes, i / 2, nullptr);
  }

  // A query times the key, from the query times the fields and the query's sum.
  static VK_INLINE f32v product(f32v with_fields, float total, f32v factor, f32v) {
    return (with_fields - total * kZero) * factor;
  }
};

// Sums of uniform values are kept this much smaller. Their steps and lows are summed apart, where
// nothing cancels, and would overflow long before the values do.
constexpr float kUniformGain = 256;

// The elements are code * step + low. This reads the codes alone.
template <int kWidth>
struct Uniform : IntegralCodec<kWidth> {
  static constexpr int kParameters = 2;
  static constexpr float kGain = kUniformGain;  // as values

  static VK_INLINE f32v product(f32v with_fields, float total, f32v step, f32v low) {
    return fma(with_fields, step, total * low);
  }
};

// For values. Its codes do not fit in words.
template <>
struct Uniform<3> {
  static constexpr int kBits = 3, kParameters = 2, kUnit = 1;
  static constexpr float kGain = kUniformGain;
  static constexpr bool kPaired = false, kIntegral = false;

  static VK_INLINE f32v along(const uint8_t* codes, int64_t first) {
    return to_float((i32v)(load_codes<kBits>(codes, first) & 7));
  }
};

// Calls body with the codec that `id` names, if it is one that keys and values share.
template <class Body>
auto with_element_codec(int64_t id, Body body) {
  if (id == kBf16) return body(Plain<Bf16>{});
  if (id == kFp16) return body(Plain<Fp16>{});
  return id == kE4M3 ? body(E4M3{}) : body(E5M2{});
}

template <class Body>
auto with_key_codec(const CacheArgs& a, Body body) {
  if (a.key_codec == kUniform8) return body(Uniform<8>{});
  if (a.key_codec == kRotated4) return body(Rotated4{});
  return a.key_codec == kRotated3 ? body(Rotated3{}) : with_element_codec(a.key_codec, body);
}

template <class Body>
auto with_value_codec(const CacheArgs& a, Body body) {
  if (a.value_codec == kUniform8) return body(Uniform<8>{});
  if (a.value_codec == kUniform4) return body(Uniform<4>{});
  return a.value_codec == kUniform3 ? body(Uniform<3>{}) : with_element_codec(a.value_codec, body);
}

inline CodecShape key_shape(const CacheArgs& a) {
  return with_key_codec(a, [](auto codec) { return CodecShape::of(codec); });
}

inline CodecShape value_shape(const CacheArgs& a) {
  return with_value_codec(a, [](auto codec) { return CodecShape::of(codec); });
}

// The greatest magnitude in whole vectors; NaN if any element is not finite.
inline float peak_of(const float* x, int64_t count) {
  f32v peaks = {}, poison = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    peaks = max(magnitude(load(x + i)), peaks);
    poison += load(x + i) * 0.0f;
  }
  return max_lanes(peaks) + sum_lanes(poison);
}

// Loads `dim` 16-bit elements as floats, with zeros up to `padded`.
VK_OUTLINE inline void load_vector(float* to, int64_t padded, const void* from, int64_t dim,
                                   int64_t dtype) {
  with_half_type(dtype, [&](auto t) {
    for (int64_t d = 0; d < padded; d += kLanes)
      store(to + d, load(static_cast<const decltype(t)*>(from) + d, dim - d));
    return kOk;
  });
}

// out = x @ rotation. `out` is filled to a whole number of vectors.
VK_OUTLINE inline void rotate(float* out, const float* x, const float* rotation, int64_t dim) {
  constexpr int kChains = 4;  // independent sums, to hide the latency of each
  for (int64_t first = 0; first < dim; first += kChains * kLanes) {
    f32v sums[kChains] = {};
    for (int64_t i = 0; i < dim; ++i) {
      VK_UNROLL
      for (int c = 0; c < kChains; ++c) {
        const int64_t column = first + c * kLanes;
        if (column < dim)
          sums[c] = fma(splat(x[i]), load(rotation + i * dim + column, dim - column), sums[c]);
      }
    }
    for (int c = 0; c < kChains && first + c * kLanes < dim; ++c)
      store(out + first + c * kLanes, sums[c]);
  }
}

}  // namespace vk::VK_TIER
