// Moves the codes of GGUF's blocks into our order, eight at a time in a 64-bit word.
#pragma once

#include "core/threads.h"

namespace vk::VK_TIER {

constexpr uint64_t kEachByte = 0x0101010101010101;
constexpr int kMostBlockCodes = 256;

// Where a field's bits of each eight codes lie in a block.
struct FieldPlaces {
  uint8_t byte[kMostBlockCodes / 8], shift[kMostBlockCodes / 8];

  FieldPlaces(int64_t first, int64_t bits, int64_t run, int64_t codes) : byte(), shift() {
    for (int64_t code = 0; bits && code < codes; code += 8) {
      byte[code / 8] = first + code / (run * 8 / bits) * run + code % run;
      shift[code / 8] = code / run * bits % 8;
    }
  }
};

// The two fields of `bits` in each pair of bytes, side by side in one byte.
VK_INLINE uint32_t side_by_side(uint64_t fields, int bits) {
  fields = (fields | fields >> (8 - bits)) & 0x00FF00FF00FF00FF;
  fields = (fields | fields >> 8) & 0x0000FFFF0000FFFF;
  return fields | fields >> 16;
}

// Bit i of `byte` as byte i.
VK_INLINE uint64_t spread_bits(uint8_t byte) {
  return ((byte * kEachByte & 0x8040201008040201) + 0x7F * kEachByte) >> 7 & kEachByte;
}

template <int kHighBits>
int64_t repack_with(const RepackArgs& a, int threads) {
  const FieldPlaces low(a.nibbles_first, 4, a.nibbles_run, a.block_codes);
  const FieldPlaces high(a.high_first, kHighBits, a.high_run, a.block_codes);
  const int64_t eights = a.block_codes / 8;
  const bool one_byte = a.high_run == 1;
  parallel_for(a.count, a.block_codes, threads, [&](int64_t index, int) {
    const uint8_t* const block = a.blocks + index * a.block_bytes;
    uint8_t* to = a.codes + index * eights * (4 + kHighBits);
    for (int64_t first = 0; first < eights; first += 4, to += 4 * (4 + kHighBits)) {
      uint32_t words[4 + kHighBits] = {};
      VK_UNROLL
      for (int j = 0; j < 4; ++j) {
        const auto fields = [&](const FieldPlaces& at, int bits) {
          const uint64_t bytes = read<uint64_t>(block + at.byte[first + j]);
          return bytes >> at.shift[first + j] & ((1 << bits) - 1) * kEachByte;
        };
        words[j] = side_by_side(fields(low, 4), 4);
        if constexpr (kHighBits > 0) {
          const uint64_t own =
              one_byte ? spread_bits(block[high.byte[first + j]]) : fields(high, kHighBits);
          words[4 + 2 * kHighBits * j / 8] |= side_by_side(own, kHighBits) << 2 * kHighBits * j % 8;
        }
      }
      std::memcpy(to, words, sizeof(words));
    }
  });
  return kOk;
}

inline int64_t repack(const RepackArgs& a, int threads) {
  return a.high_bits == 0   ? repack_with<0>(a, threads)
         : a.high_bits == 1 ? repack_with<1>(a, threads)
                            : repack_with<2>(a, threads);
}

}  // namespace vk::VK_TIER
