// The use of the eight tiles: 2 x 2 of sums, two of activation rows and two of weights.
#pragma once

#include "core/tile.h"

namespace vk::VK_TIER {

constexpr int kTileHeight = 16, kTileRowBytes = 64;
constexpr int kUpperRows = 4, kLowerRows = 5, kLeftWeights = 6, kRightWeights = 7;

// Of the two tiles of sums for the upper (0) or lower (1) rows, the left one. The right is next.
constexpr int left_sums(int half) { return 2 * half; }

// While it lives, this thread's tiles take `kRowBytes` of each row of activations at a time. Other
// libraries configure tiles too, and tiles that are in use slow every context switch.
template <int kRowBytes>
class ConfiguredTiles {
 public:
  ConfiguredTiles() {
    alignas(kCacheLine) static constexpr Config kConfig = config();
    configure_tiles(&kConfig);
  }
  ConfiguredTiles(const ConfiguredTiles&) = delete;
  ~ConfiguredTiles() { release_tiles(); }

 private:
  struct Config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };

  static constexpr Config config() {
    Config c{};
    c.palette = 1;
    for (int tile = 0; tile <= kRightWeights; ++tile) {
      c.row_bytes[tile] = tile == kUpperRows || tile == kLowerRows ? kRowBytes : kTileRowBytes;
      c.rows[tile] = tile >= kLeftWeights ? kRowBytes / 4 : kTileHeight;
    }
    return c;
  }
};

}  // namespace vk::VK_TIER
