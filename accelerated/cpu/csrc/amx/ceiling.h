// The ceilings of a tier that multiplies in tiles.
#pragma once

#include "amx/tiles.h"
#include "ops/ceiling.h"

namespace vk::VK_TIER {

// As ceiling(), where a round is one multiplication of bf16 tiles.
inline int64_t tile_ceiling(const CeilingArgs& a, int threads) {
  CeilingArgs reading = a;
  reading.rounds = 0;
  ceiling(reading, threads);
  const int64_t steps = ceil_div(a.rounds, 4);
#pragma omp parallel for num_threads(threads)
  for (int t = 0; t < threads; ++t) {
    const ConfiguredTiles<kTileRowBytes> configured;
    for (int64_t step = 0; step < steps; ++step) {
      multiply_bf16_tiles<left_sums(0), kUpperRows, kLeftWeights>();
      multiply_bf16_tiles<left_sums(0) + 1, kUpperRows, kRightWeights>();
      multiply_bf16_tiles<left_sums(1), kLowerRows, kLeftWeights>();
      multiply_bf16_tiles<left_sums(1) + 1, kLowerRows, kRightWeights>();
    }
  }
  a.result[0] = 2.0 * kTileHeight * kLanes * kChunk * 4 * steps * threads;
  return kOk;
}

}  // namespace vk::VK_TIER
