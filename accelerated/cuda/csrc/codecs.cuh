// The codecs, between a call's vectors and a tile's rows. reference/formats/kv_codecs.py defines
// them.
#pragma once

#include <cuda_fp8.h>

#include "rotation.cuh"

namespace vk {

struct Plain {
  static VK_STEP void encode(const Tile& tile, const Part& part, const Vectors& from) {
    copy_rows(tile.tokens, part.bytes, from.aligned,
              [&](int t) { return Ends{tile.row(t) + part.codes_at, from.row(tile, t)}; });
  }

  static VK_STEP void decode(const Tile& tile, const Part& part, const Vectors& to) {
    copy_rows(tile.tokens, part.bytes, to.aligned,
              [&](int t) { return Ends{to.row(tile, t), tile.row(t) + part.codes_at}; });
  }
};

template <__nv_fp8_interpretation_t kKind>
struct Fp8 {
  static VK_STEP void encode(const Tile& tile, const Part& part, const Vectors& from) {
    for_each(tile.tokens, tile.shape.chunks, [&](int t, int c) {
      Chunk chunk = from.load(tile, t, c);
      if (part.scale != 1) VK_EACH(i) chunk.x[i] /= part.scale;
      pack<8>(tile, part, t, c,
              [&](int i) { return __nv_cvt_float_to_fp8(chunk.x[i], __NV_SATFINITE, kKind); });
    });
  }

  static VK_STEP void decode(const Tile& tile, const Part& part, const Vectors& to) {
    for_each(tile.tokens, tile.shape.chunks, [&](int t, int c) {
      const auto value_of = [&](int code) {
        return __half2float(__nv_cvt_fp8_to_halfraw(code, kKind)) * part.scale;
      };
      to.store(tile, t, c, unpack<8>(tile, part, t, c, value_of));
    });
  }
};

// Loads the vectors into plane 0, and calls found(t, low, high) with each one's least and greatest
// element. high is infinite if any element is not finite.
template <class Found>
VK_STEP void load_with_range(const Tile& tile, const Vectors& from, Found found) {
  for_each(tile.tokens, tile.shape.chunks, [&](int t, int c) {
    const Chunk chunk = from.load(tile, t, c);
    chunk_of(tile.floats(0, t), c) = chunk;
    float low = INFINITY, high = -INFINITY;
    VK_EACH(i) if (c * kChunkSize + i < tile.shape.dim) {
      low = fminf(low, chunk.x[i]);
      high = fmaxf(high, fabsf(chunk.x[i]) < INFINITY ? chunk.x[i] : INFINITY);
    }
    tile.summary(t, c) = {low, high};
  });
  for_each(1, tile.tokens, [&](int, int t) {
    float low = INFINITY, high = -INFINITY;
    for (int c = 0; c < tile.shape.chunks; ++c) {
      low = fminf(low, tile.summary(t, c).first);
      high = fmaxf(high, tile.summary(t, c).second);
    }
    found(t, low, high);
  });
}

template <int kBits>
struct Uniform {
  static constexpr float kTop = (1 << kBits) - 1;
  static constexpr int kStep = 0, kLow = 1;

  // Differences are of halves, because that of two finite values can overflow.
  static VK_STEP void encode(const Tile& tile, const Part& part, const Vectors& from) {
    load_with_range(tile, from, [&](int t, float low, float high) {
      const bool finite = high < INFINITY;
      const __nv_bfloat16 stored_low = __float2bfloat16(finite ? low : 0);
      const float half_range = fmaxf(high / 2 - __bfloat162float(stored_low) / 2, 0);
      parameter(tile, part, t, kLow) = stored_low;
      parameter(tile, part, t, kStep) = __float2bfloat16(finite ? half_range / (kTop / 2) : NAN);
    });
    for_each(tile.tokens, tile.shape.chunks, [&](int t, int c) {
      const Chunk chunk = chunk_of(tile.floats(0, t), c);
      const float step = __bfloat162float(parameter(tile, part, t, kStep));
      const float half_low = __bfloat162float(parameter(tile, part, t, kLow)) / 2;
      pack<kBits>(tile, part, t, c, [&](int i) {
        const float code = (chunk.x[i] / 2 - half_low) / step * 2 + 0.5f;
        return step > 0 ? int(fminf(fmaxf(code, 0), kTop)) : 0;
      });
    });
  }

  static VK_STEP void decode(const Tile& tile, const Part& part, const Vectors& to) {
    for_each(tile.tokens, tile.shape.chunks, [&](int t, int c) {
      const float step = __bfloat162float(parameter(tile, part, t, kStep));
      const float low = __bfloat162float(parameter(tile, part, t, kLow));
      const auto value_of = [&](int code) { return fmaf(float(code), step, low); };
      to.store(tile, t, c, unpack<kBits>(tile, part, t, c, value_of));
    });
  }
};

template <int kBits>
struct Rotated {
  // A vector's summary is its peak, which it is divided by to keep its squares in range, and the
  // RMS of that quotient. The peak is NaN if the vector is not finite.
  static VK_STEP void encode(const Tile& tile, const Part& part, const Vectors& from) {
    const int chunks = tile.shape.chunks;
    const float* levels = tile.shape.cache.centroids;
    load_with_range(tile, from, [&](int t, float low, float high) {
      tile.summary(t).first = high < INFINITY ? fmaxf(high, -low) : NAN;
    });
    for_each(tile.tokens, chunks, [&](int t, int c) {
      Chunk chunk = chunk_of(tile.floats(0, t), c);
      const float peak = tile.summary(t).first;
      float squares = 0;
      VK_EACH(i) {
        chunk.x[i] = peak > 0 ? chunk.x[i] / peak : 0;
        squares = fmaf(chunk.x[i], chunk.x[i], squares);
      }
      chunk_of(tile.floats(0, t), c) = chunk;
      tile.summary(t, c).first = squares;
    });
    for_each(1, tile.tokens, [&](int, int t) { tile.summary(t).second = rms(tile, t); });
    const int plane = rotate<false>(tile);
    for_each(tile.tokens, chunks, [&](int t, int c) {
      const Chunk chunk = chunk_of(tile.floats(plane, t), c);
      const float size = tile.summary(t).second, inverse = size > 0 ? 1 / size : 0;
      float squares = 0;
      pack<kBits>(tile, part, t, c, [&](int i) {
        const int code = nearest(levels, chunk.x[i] * inverse);
        squares = fmaf(levels[code], levels[code], squares);
        return code;
      });
      tile.summary(t, c).first = squares;
    });
    for_each(1, tile.tokens, [&](int, int t) {
      const float factor = tile.summary(t).first * (tile.summary(t).second / rms(tile, t));
      parameter(tile, part, t, 0) = __float2bfloat16(factor > kLargestBf16 ? kLargestBf16 : factor);
    });
  }

  // The factor comes last, so that no sum overflows.
  static VK_STEP void decode(const Tile& tile, const Part& part, const Vectors& to) {
    for_each(tile.tokens, tile.shape.chunks, [&](int t, int c) {
      const auto level = [&](int code) { return tile.shape.cache.centroids[code]; };
      chunk_of(tile.floats(0, t), c) = unpack<kBits>(tile, part, t, c, level);
    });
    const int plane = rotate<true>(tile);
    for_each(tile.tokens, tile.shape.chunks, [&](int t, int c) {
      Chunk chunk = chunk_of(tile.floats(plane, t), c);
      VK_EACH(i) chunk.x[i] *= __bfloat162float(parameter(tile, part, t, 0));
      to.store(tile, t, c, chunk);
    });
  }

 private:
  // Ties go up.
  static VK_STEP int nearest(const float* levels, float x) {
    int code = 0;
    VK_UNROLL
    for (int jump = 1 << (kBits - 1); jump; jump /= 2)
      if (x >= (levels[code + jump - 1] + levels[code + jump]) / 2) code += jump;
    return code;
  }

  // From the sums of squares in the chunks' summaries.
  static VK_STEP float rms(const Tile& tile, int t) {
    float squares = 0;
    for (int c = 0; c < tile.shape.chunks; ++c) squares += tile.summary(t, c).first;
    return sqrtf(squares / tile.shape.dim);
  }
};

template <class Body>
VK_STEP void with_codec(const Part& part, Body body) {
  switch (part.codec) {
    case kE4M3:
      return body(Fp8<__NV_E4M3>{});
    case kE5M2:
      return body(Fp8<__NV_E5M2>{});
    case kUniform8:
      return body(Uniform<8>{});
    case kUniform4:
      return body(Uniform<4>{});
    case kUniform3:
      return body(Uniform<3>{});
    case kRotated4:
      return body(Rotated<4>{});
    case kRotated3:
      return body(Rotated<3>{});
    default:
      return body(Plain{});
  }
}

}  // namespace vk
