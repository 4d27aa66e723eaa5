// Where the parts of one head's page lie. reference/formats/kv_layout.py describes them.
#pragma once

#include "core/vec.h"

namespace vk::VK_TIER {

constexpr int64_t kParameterBytes = 2;

// What code outside the inner loops needs to know of a codec.
struct CodecShape {
  int64_t bits, parameters, unit;
  float gain;

  template <class Codec>
  static constexpr CodecShape of(Codec) {
    return {Codec::kBits, Codec::kParameters, Codec::kUnit, Codec::kGain};
  }
};

// One token's bytes, wherever they lie.
struct Token {
  const uint8_t *key, *value, *parameters;
  int64_t key_step, parameter_step;  // between the key's units, and between parameters
};

// Offsets are in bytes from the start of the head's page.
struct PageShape {
  int64_t size, key_bytes, unit, value_bytes, parameters;

  PageShape(int64_t block_size, int64_t dim, CodecShape key, CodecShape value)
      : size(block_size),
        key_bytes(ceil_div(dim * key.bits, 8)),
        unit(key_bytes % key.unit ? 1 : key.unit),
        value_bytes(ceil_div(dim * value.bits, 8)),
        parameters(key.parameters + value.parameters) {}

  int64_t key(int64_t token) const { return token * unit; }
  int64_t value(int64_t token) const { return size * key_bytes + token * value_bytes; }
  int64_t parameter(int64_t index, int64_t token) const {
    return value(size) + (index * size + token) * kParameterBytes;
  }
  int64_t bytes() const { return parameter(parameters, 0); }

  uint8_t* page(const CacheArgs& a, int64_t block, int64_t head) const {
    return a.pages + block * a.page_stride + head * bytes();
  }

  Token get(const uint8_t* page, int64_t token) const {
    return {page + key(token), page + value(token), page + parameter(0, token), size * unit,
            size * kParameterBytes};
  }

  // Stores a token of the shape `source`, which may have fewer dimensions than this one, and
  // then units of one byte.
  void put(uint8_t* page, int64_t token, const Token& from, const PageShape& source) const {
    if (source.unit == unit) {
      const auto scatter = unit == 1   ? copy_units<uint8_t>
                           : unit == 2 ? copy_units<uint16_t>
                                       : copy_units<uint32_t>;
      scatter(page + key(token), size * unit, from.key, from.key_step, source.key_bytes);
    } else {
      for (int64_t i = 0; i < source.key_bytes; ++i)
        page[key(token + i / unit * size) + i % unit] = from.key[i * from.key_step];
    }
    std::memcpy(page + value(token), from.value, source.value_bytes);
    copy_units<uint16_t>(page + parameter(0, token), size * kParameterBytes, from.parameters,
                         from.parameter_step, parameters * kParameterBytes);
  }

  template <class Unit>
  static VK_OUTLINE void copy_units(uint8_t* to, int64_t to_step, const uint8_t* from,
                                    int64_t from_step, int64_t bytes) {
    for (; bytes > 0; bytes -= sizeof(Unit), to += to_step, from += from_step)
      write(to, read<Unit>(from));
  }
};

}  // namespace vk::VK_TIER
