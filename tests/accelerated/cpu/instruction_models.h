// Instructions that the host may lack, in software, after the pseudocode of Intel's manual. Where
// the hardware would fault, the process ends with the reason.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "avx512_model.h"

namespace model {

// Of all threads. conform_library.py mirrors it.
struct Counts {
  int64_t tile_loads, tile_multiplies, threads_with_tiles;
};

extern "C" {
inline __attribute__((used, visibility("default"))) Counts model_counts;
}

inline void count(int64_t& counter, int64_t by = 1) {
  __atomic_fetch_add(&counter, by, __ATOMIC_RELAXED);
}

inline void require(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "fault: %s\n", fault);
  std::_Exit(1);
}

// Adds to each lane of `sums` its four products of unsigned and signed bytes, without saturating.
// kWidth is a vector's bytes.
template <int kWidth>
inline void vpdpbusd(void* sums, const void* unsigned_bytes, const void* signed_bytes) {
  typedef uint32_t Lanes __attribute__((vector_size(kWidth), aligned(1), may_alias));
  typedef int32_t Signed __attribute__((vector_size(kWidth)));
  const Lanes a = *static_cast<const Lanes*>(unsigned_bytes);
  const Lanes b = *static_cast<const Lanes*>(signed_bytes);
  for (int bit = 0; bit < 32; bit += 8)
    *static_cast<Lanes*>(sums) += (a >> bit & 0xFF) * (Lanes)((Signed)(b << (24 - bit)) >> 24);
}

#if defined(__AVX512F__) || VK_LANES == 16
typedef uint32_t Row __attribute__((vector_size(64)));

inline __m512 flushed(Row bits) {
  return (__m512)((bits & 0x7F800000) == 0 ? bits & 0x80000000 : bits);
}

// Rounds to nearest even, and takes subnormal inputs and results as zero.
inline Row flushing_fma(Row a, Row b, Row sum) {
  return (Row)flushed((Row)_mm512_fmadd_ps(flushed(a), flushed(b), flushed(sum)));
}

inline Row flushing_add(Row a, Row b) { return (Row)flushed((Row)(flushed(a) + flushed(b))); }

// The pair's upper element comes first.
inline Row vdpbf16ps(Row sum, Row a, Row b) {
  return flushing_fma(a << 16, b << 16, flushing_fma(a & 0xFFFF0000, b & 0xFFFF0000, sum));
}

enum class Product { kBf16, kFp16, kSignedByUnsigned };

// One thread's tiles, in palette 1.
class Tiles {
 public:
  void configure(const void* from) {
    uint8_t bytes[64];
    std::memcpy(bytes, from, sizeof(bytes));
    release();
    if (!bytes[0]) return;
    require(bytes[0] == 1, "there is no such palette");
    require(!bytes[1], "a start row is only for restarts, which the model lacks");
    for (int i = 2; i < 16; ++i) require(!bytes[i], "a reserved byte is set");
    for (int t = 0; t < 16; ++t) {
      const int row_bytes = bytes[16 + 2 * t] | bytes[17 + 2 * t] << 8, rows = bytes[48 + t];
      require(t < kCount || (!row_bytes && !rows), "a tile beyond the palette is configured");
      require(row_bytes <= 64 && rows <= 16, "a tile is too large");
      require(!row_bytes == !rows, "a tile has rows or columns, but not both");
      if (t < kCount) tiles_[t] = {{}, rows, row_bytes};
    }
    configured_ = true;
    count(model_counts.threads_with_tiles);
  }

  void release() {
    count(model_counts.threads_with_tiles, -configured_);
    configured_ = false;
  }

  void zero(int tile) { std::memset(at(tile).data, 0, sizeof(Tile::data)); }

  void load(int tile, const void* from, int64_t stride) {
    Tile& t = in_lanes(tile);
    zero(tile);
    for (int r = 0; r < t.rows; ++r)
      std::memcpy(&t.data[r], static_cast<const char*>(from) + r * stride, t.row_bytes);
    count(model_counts.tile_loads);
  }

  void store(int tile, void* to, int64_t stride) {
    const Tile& t = in_lanes(tile);
    for (int r = 0; r < t.rows; ++r)
      std::memcpy(static_cast<char*>(to) + r * stride, &t.data[r], t.row_bytes);
  }

  __attribute__((noinline)) void multiply(Product product, int sums, int first, int second) {
    require(sums != first && sums != second && first != second, "a tile is named twice");
    Tile &c = in_lanes(sums), &a = in_lanes(first), &b = in_lanes(second);
    require(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes / 4 == b.rows,
            "the shapes of a product do not match");
    for (int m = 0; m < c.rows; ++m) {
      Row even = {}, odd = {};  // floats are summed apart by their place in a pair
      for (int k = 0; k < b.rows; ++k) {
        const Row x = a.data[m][k] + Row{}, w = b.data[k];
        if (product == Product::kSignedByUnsigned) {
          vpdpbusd<sizeof(Row)>(&c.data[m], &w, &x);
        } else {
          even = flushing_fma(widened(product, x), widened(product, w), even);
          odd = flushing_fma(widened(product, x >> 16), widened(product, w >> 16), odd);
        }
      }
      if (product != Product::kSignedByUnsigned)
        c.data[m] = flushing_add(c.data[m], flushing_add(even, odd));
    }
    count(model_counts.tile_multiplies);
  }

 private:
  static constexpr int kCount = 8;

  struct Tile {
    Row data[16];
    int rows, row_bytes;
  };

  // Of each lane's low half. fp16's subnormals are normal in fp32, and so are kept.
  static Row widened(Product product, Row lanes) {
    if (product == Product::kBf16) return lanes << 16;
    return (Row)_mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)lanes));
  }

  Tile& at(int tile) {
    require(configured_, "tiles are used without a configuration");
    require(tile < kCount && tiles_[tile].rows, "a tile that is not configured is used");
    return tiles_[tile];
  }

  Tile& in_lanes(int tile) {
    require(at(tile).row_bytes % 4 == 0, "a tile's rows are not whole lanes");
    return tiles_[tile];
  }

  Tile tiles_[kCount];
  bool configured_;
};

inline thread_local Tiles tiles;
#endif

}  // namespace model
