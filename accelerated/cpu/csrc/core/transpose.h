// Transposes a matrix of 1- or 2-byte units, in squares whose rows are 16 bytes.
#pragma once

#include "core/vec.h"

namespace vk::VK_TIER {

// a[first], b[first], a[first + 1], b[first + 1], ...
template <int kCount, class Row>
VK_INLINE Row zipped(Row a, Row b, int first) {
  Row order = {};
  VK_UNROLL
  for (int i = 0; i < kCount; ++i) order[i] = first + i / 2 + i % 2 * kCount;
  return permuted(a, b, order);
}

// Strides are in bytes. The rows and columns of `from` are multiples of 16.
template <class Unit>
VK_OUTLINE void transpose(uint8_t* to, int64_t to_stride, const uint8_t* from, int64_t from_stride,
                          int64_t rows, int64_t columns) {
  typedef Unit Row __attribute__((vector_size(16)));
  constexpr int kSide = sizeof(Row) / sizeof(Unit), kRounds = __builtin_ctz(kSide);
  for (int64_t r = 0; r < rows; r += kSide) {
    for (int64_t c = 0; c < columns; c += kSide) {
      Row square[kRounds + 1][kSide];
      VK_UNROLL
      for (int i = 0; i < kSide; ++i)
        square[0][i] = read<Row>(from + (r + i) * from_stride + c * sizeof(Unit));
      // A round turns the bits of a unit's (row, column) by one place.
      VK_UNROLL
      for (int n = 0; n < kRounds; ++n) {
        VK_UNROLL
        for (int i = 0; i < kSide; ++i)
          square[n + 1][i] =
              zipped<kSide>(square[n][i / 2], square[n][(i + kSide) / 2], i % 2 * kSide / 2);
      }
      VK_UNROLL
      for (int i = 0; i < kSide; ++i)
        write(to + (c + i) * to_stride + r * sizeof(Unit), square[kRounds][i]);
    }
  }
}

}  // namespace vk::VK_TIER
