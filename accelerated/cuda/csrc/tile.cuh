// A tile: one head of a few tokens, held in shared memory with a row for each token.
//
// Every op but block copy passes through one. Pages hold keys transposed, and a tile is where they
// are turned, so that global memory is read and written along its rows on both sides.
#pragma once

#include "abi.h"
#include "bytes.cuh"

namespace vk {

// Eight codes of any codec fill whole bytes, so a thread takes a chunk of eight elements.
constexpr int kChunkSize = 8;
constexpr int kParameterBytes = 2;

// A key or a value: its codec, and where it lies in a tile's row. Offsets are in bytes.
struct Part {
  int codec, bits, bytes, unit, parameters, codes_at, parameters_at;
  float scale;

  Part(int64_t id, int64_t dim, double layer_scale) : codec(id), scale(layer_scale) {
    const bool uniform = id == kUniform8 || id == kUniform4 || id == kUniform3;
    const bool rotated = id == kRotated4 || id == kRotated3;
    parameters = uniform ? 2 : rotated ? 1 : 0;
    bits = id == kUniform3 || id == kRotated3   ? 3
           : id == kUniform4 || id == kRotated4 ? 4
           : id >= kE4M3                        ? 8
                                                : 16;
    bytes = ceil_div(dim * bits, 8);
    unit = parameters && bits != 3 && bytes % 4 == 0 ? 4 : bits == 16 ? 2 : 1;
  }
};

// What is the same for every tile of a call. reference/formats/kv_layout.py describes a page.
struct Shape {
  CacheArgs cache;
  Part key, value;
  int dim, chunks, tokens, parameter_bytes, slot_bytes, row_bytes, floats;
  int key_alignment, value_alignment, parameter_alignment;  // in the pages

  explicit Shape(const CacheArgs& a)
      : cache(a),
        key(a.key_codec, a.head_dim, a.key_scale),
        value(a.value_codec, a.head_dim, a.value_scale),
        dim(a.head_dim),
        chunks(ceil_div(dim, kChunkSize)),
        tokens(dim > kWidestHead / 2 ? 16 : 32),
        parameter_bytes((key.parameters + value.parameters) * kParameterBytes),
        slot_bytes(key.bytes + value.bytes + parameter_bytes) {
    key.codes_at = 0;
    value.codes_at = round_up(chunks * key.bits, kWord);
    key.parameters_at = value.codes_at + round_up(chunks * value.bits, kWord);
    value.parameters_at = key.parameters_at + key.parameters * kParameterBytes;
    row_bytes = key.parameters_at + kWord;
    floats = parameter_bytes ? tokens * chunks * kChunkSize : 0;
    const int heads = alignment(a.pages, a.page_stride, a.block_size * slot_bytes);
    key_alignment = alignment(heads, a.block_size * key.unit);
    value_alignment = alignment(heads, a.block_size * key.bytes, value.bytes);
    parameter_alignment = alignment(heads, a.block_size * (key.bytes + value.bytes));
  }

  int64_t tasks(int64_t all_tokens) const { return ceil_div(all_tokens, tokens) * cache.kv_heads; }
  int shared_bytes_of_rows() const;
  int shared_bytes() const;  // with the codecs' scratch
};

// A token's place in the cache.
struct alignas(kWord) Place {
  uint8_t* page;  // of its head; null if it has no valid slot
  int64_t token;
};

// Two numbers that sum up a chunk or a vector.
struct Summary {
  float first, second;
};

inline int Shape::shared_bytes_of_rows() const { return tokens * (sizeof(Place) + row_bytes); }

inline int Shape::shared_bytes() const {
  return shared_bytes_of_rows() + tokens * sizeof(Summary) + floats * 2 * sizeof(float) +
         floats / kChunkSize * sizeof(Summary);
}

class Tile {
 public:
  // Tasks take the heads in turn, so that neighbouring blocks read neighbouring memory.
  VK_STEP Tile(const Shape& s, int64_t all_tokens, uint32_t task, uint8_t* shared)
      : shape(s),
        head(task % uint32_t(s.cache.kv_heads)),
        first(int64_t{task / uint32_t(s.cache.kv_heads)} * s.tokens),
        tokens(least(s.tokens, all_tokens - first)),
        places_(&as<Place>(shared)),
        rows_(shared + s.tokens * sizeof(Place)) {}

  const Shape& shape;
  const int head;
  const int64_t first;
  const int tokens;

  VK_STEP uint8_t* row(int t) const { return rows_ + t * shape.row_bytes; }

  // Scratch for the codecs that have parameters: two planes of floats, and summaries.
  VK_STEP float* floats(int plane, int t) const {
    return &as<float>(row(shape.tokens)) + plane * shape.floats + t * shape.chunks * kChunkSize;
  }
  VK_STEP Summary& summary(int t) const { return (&as<Summary>(floats(2, 0)))[t]; }
  VK_STEP Summary& summary(int t, int chunk) const {
    return summary(shape.tokens + chunk * shape.tokens + t);
  }

  // slot_of(i) is the slot of the call's token i. This is the one check of an index.
  template <class SlotOf>
  VK_STEP void locate(SlotOf slot_of) const {
    const CacheArgs& a = shape.cache;
    for_each(1, tokens, [&](int, int t) {
      const int64_t slot = slot_of(first + t);
      places_[t] = {};
      if (slot < 0 || slot >= a.num_blocks * a.block_size) return;
      uint8_t* page = a.pages + slot / a.block_size * a.page_stride;
      places_[t] = {page + head * a.block_size * shape.slot_bytes, slot % a.block_size};
    });
  }

  // A token with no place is not stored, and loads as zeros.
  VK_STEP void store() const { transfer<true>(); }
  VK_STEP void load() const { transfer<false>(); }

 private:
  struct FourBytes {  // at any address
    uint8_t bytes[4];
  };

  template <bool kStore>
  VK_STEP void transfer() const {
    const int64_t size = shape.cache.block_size;
    if (shape.key.unit == 4 && shape.key_alignment >= 4) {
      transfer_keys<kStore, uint32_t>();
    } else if (shape.key.unit == 4) {
      transfer_keys<kStore, FourBytes>();
    } else if (shape.key.unit == 2) {
      transfer_keys<kStore, uint16_t>();
    } else {
      transfer_keys<kStore, uint8_t>();
    }
    copy_rows(tokens, shape.value.bytes, shape.value_alignment, [&](int t) {
      uint8_t *held = row(t) + shape.value.codes_at,
              *paged = address(t, size * shape.key.bytes, shape.value.bytes);
      return kStore ? Ends{paged, held} : Ends{held, paged};
    });
    if (!shape.parameter_bytes) return;
    for_each(shape.parameter_bytes / kParameterBytes, tokens, [&](int p, int t) {
      const int before = shape.key.bytes + shape.value.bytes + p * kParameterBytes;
      uint8_t *held = row(t) + shape.key.parameters_at + p * kParameterBytes,
              *paged = address(t, size * before, kParameterBytes);
      if (shape.parameter_alignment > 1) return move<kStore, uint16_t>(held, paged);
      move<kStore, uint8_t>(held, paged);
      move<kStore, uint8_t>(held + 1, paged ? paged + 1 : nullptr);
    });
  }

  // Where tokens follow one another in their pages, as a prefill's do, a thread moves one unit of
  // a whole word of tokens. Otherwise neighbouring threads take neighbouring tokens.
  template <bool kStore, class Unit>
  VK_STEP void transfer_keys() const {
    constexpr int kRun = kWord / sizeof(Unit);
    const int units = shape.key.bytes / sizeof(Unit);
    const int64_t step = shape.cache.block_size * sizeof(Unit);
    const bool in_runs = all_of(tokens, [&](int t) {
      const Place here = places_[t], start = places_[t - t % kRun];
      return shape.key_alignment == kWord && tokens % kRun == 0 && here.page &&
             here.page == start.page && start.token % kRun == 0 &&
             here.token == start.token + t % kRun;
    });
    if (!in_runs) {
      return for_each(units, tokens, [&](int u, int t) {
        move<kStore, Unit>(row(t) + u * sizeof(Unit), address(t, u * step, sizeof(Unit)));
      });
    }
    for_each(units, tokens / kRun, [&](int u, int run) {
      uint4& paged = as<uint4>(address(run * kRun, u * step, sizeof(Unit)));
      union {
        uint4 word;
        Unit units[kRun];
      } turned = {kStore ? uint4{} : paged};
      VK_UNROLL
      for (int i = 0; i < kRun; ++i) {
        Unit& held = as<Unit>(row(run * kRun + i) + u * sizeof(Unit));
        (kStore ? turned.units[i] : held) = kStore ? held : turned.units[i];
      }
      if (kStore) paged = turned.word;
    });
  }

  template <bool kStore, class T>
  static VK_STEP void move(uint8_t* held, uint8_t* paged) {
    if (!kStore) as<T>(held) = paged ? as<T>(paged) : T{};
    if (kStore && paged) as<T>(paged) = as<T>(held);
  }

  // Of token t in a field that starts at `field` in its page, with `stride` bytes for each token.
  VK_STEP uint8_t* address(int t, int64_t field, int stride) const {
    const Place place = places_[t];
    return place.page ? place.page + field + place.token * stride : nullptr;
  }

  Place* const places_;
  uint8_t* const rows_;
};

}  // namespace vk
