// TurboQuant's rotation of a tile's vectors. reference/formats/turboquant.py defines it.
#pragma once

#include "chunk.cuh"

namespace vk {

// The matrix is a sign for each row, times a Hadamard matrix, over sqrt(dim). Its first column
// therefore holds the signs and the factor.
template <bool kInverse>
VK_STEP int rotate_by_butterflies(const Tile& tile) {
  const Shape& s = tile.shape;
  const auto apply_signs = [&](Chunk& chunk, int c) {
    VK_EACH(i) chunk.x[i] *= s.cache.rotation[(c * kChunkSize + i) * s.dim];
  };
  int plane = 0;
  for (int span = 1; span < s.chunks; span *= 2, plane ^= 1) {
    for_each(tile.tokens, s.chunks, [&](int t, int c) {
      Chunk low = chunk_of(tile.floats(plane, t), c & ~span);
      Chunk high = chunk_of(tile.floats(plane, t), c | span);
      if (!kInverse && span == 1) apply_signs(low, c & ~span), apply_signs(high, c | span);
      VK_EACH(i) low.x[i] += c & span ? -high.x[i] : high.x[i];
      if (2 * span == s.chunks) {
        VK_UNROLL
        for (int near = 1; near < kChunkSize; near *= 2) {
          const Chunk before = low;
          VK_EACH(i) low.x[i] = before.x[i & ~near] + (i & near ? -1 : 1) * before.x[i | near];
        }
        if (kInverse) apply_signs(low, c);
      }
      chunk_of(tile.floats(plane ^ 1, t), c) = low;
    });
  }
  return plane;
}

// Rotates the vectors in plane 0, and returns the plane that holds the results, padded with zeros.
template <bool kInverse>
VK_STEP int rotate(const Tile& tile) {
  const int dim = tile.shape.dim;
  if (dim > kChunkSize && (dim & (dim - 1)) == 0) return rotate_by_butterflies<kInverse>(tile);
  const float* matrix = tile.shape.cache.rotation;
  for_each(tile.tokens, tile.shape.chunks * kChunkSize, [&](int t, int j) {
    const float* x = tile.floats(0, t);
    float sum = 0;
    for (int i = 0; i < dim && j < dim; ++i)
      sum = fmaf(x[i], matrix[kInverse ? j * dim + i : i * dim + j], sum);
    tile.floats(1, t)[j] = sum;
  });
  return 1;
}

}  // namespace vk
