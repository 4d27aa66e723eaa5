// The ceilings of a tier that multiplies in tiles.
#pragma once

#include "amx/inputs.h"
#include "ops/ceiling.h"

namespace vk::VK_TIER {

template <class Input>
void multiply_tiles(int64_t steps) {
  const ConfiguredTiles<kTileRowBytes> configured;
  for (int64_t step = 0; step < steps; ++step) {
    Input::template multiply<left_sums(0), kUpperRows, kLeftWeights>();
    Input::template multiply<left_sums(0) + 1, kUpperRows, kRightWeights>();
    Input::template multiply<left_sums(1), kLowerRows, kLeftWeights>();
    Input::template multiply<left_sums(1) + 1, kLowerRows, kRightWeights>();
  }
}

// As ceiling(), where a round is one multiplication of whole tiles: of bytes, or else of bf16.
inline int64_t tile_ceiling(const CeilingArgs& a, int threads) {
  CeilingArgs reading = a;
  reading.rounds = 0;
  ceiling(reading, threads);
  const int64_t steps = ceil_div(a.rounds, 4);
  const bool bytes = a.highest;
  TaskQueue(threads, 1, threads, same_cost).for_each([&](int64_t, int) {
    bytes ? multiply_tiles<Int8Input>(steps) : multiply_tiles<VerbatimInput<kBf16>>(steps);
  });
  a.result[0] = 2.0 * kTileHeight * kLanes * (bytes ? kTileRowBytes : kChunk) * 4 * steps * threads;
  return kOk;
}

}  // namespace vk::VK_TIER
