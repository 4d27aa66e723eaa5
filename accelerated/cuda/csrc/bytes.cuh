// Moving bytes in the widest words that their addresses allow.
#pragma once

#include <vector_types.h>

#include VK_LAUNCH_HEADER

namespace vk {

constexpr int kWord = sizeof(uint4);

VK_BODY constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
VK_BODY constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
VK_BODY constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

template <class T>
VK_BODY T& as(const void* address) {
  return *static_cast<T*>(const_cast<void*>(address));
}

// The largest power of two, up to kWord, that divides all of these addresses and sizes.
template <class... Parts>
int alignment(Parts... parts) {
  const uintptr_t bits = ((uintptr_t)parts | ... | kWord);
  return bits & -bits;
}

struct Ends {
  uint8_t* to;
  const uint8_t* from;
};

// Copies `bytes` between the ends(row) of each row. A null target is skipped, and a null source
// gives zeros.
template <class Find>
VK_STEP void copy_rows(int rows, int bytes, int aligned, Find ends) {
  const auto in_words = [&](auto word) {
    using Word = decltype(word);
    for_each(rows, bytes / sizeof(Word), [&](int row, int i) {
      const auto [to, from] = ends(row);
      if (to) (&as<Word>(to))[i] = from ? (&as<Word>(from))[i] : Word{};
    });
  };
  if (bytes == 0) return;
  if (aligned == kWord) return in_words(uint4{});
  if (aligned >= 4) return in_words(uint32_t{});
  return aligned == 2 ? in_words(uint16_t{}) : in_words(uint8_t{});
}

}  // namespace vk
