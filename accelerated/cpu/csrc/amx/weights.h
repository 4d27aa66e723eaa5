// Weights as tiles. A format's `tiles` gives one step of a panel as rows of kStepBytes, each with a
// 32-bit lane for every output feature: in place if the panel is like that, and otherwise decoded
// exactly into `buffer`. A second plane follows the first.
//
// Tiles sum kBlockDepth depths from zero, and a `Scaling` adds that to the output's running sum.
#pragma once

#include "amx/inputs.h"
#include "core/steps.h"

namespace vk::VK_TIER {

constexpr int64_t kPlaneBytes = kTileHeight * kStepBytes;

// Decoded weights of this many depths stay in L1 while a block's rows pass them.
constexpr int kDecodedDepth = 256;

// One step of a panel.
struct PackedStep {
  const PanelShape& shape;
  const char *header, *codes;
  int64_t depth;  // from here to the end of the panel
};

// Fills a plane with lanes(row, column), a vector at a time.
template <int kRows = kTileHeight, class Lanes>
VK_INLINE const char* fill_plane(char* plane, Lanes lanes) {
  for_tile<kRows, kPanelVectors>([&](int row, int c) {
    write(plane + row * kStepBytes + c * sizeof(u32v), lanes(row, c * kLanes));
  });
  return plane;
}

// Of two fp32 values that bf16 holds exactly.
VK_INLINE u32v bf16_pair(u32v first, u32v second) { return first >> 16 | second; }

// Those whose tiles hold the weights themselves.
struct UnscaledWeights {
  static constexpr int kBlockDepth = kDecodedDepth, kPlanes = 1;
  static constexpr bool kDecoded = true;

  struct Scaling {
    VK_INLINE Scaling(const PackedStep&, int64_t) {}

    template <class Step>
    VK_INLINE f32v add(f32v running, u32v dot, const Step&, int64_t) const {
      return running + (f32v)dot;
    }
  };
};

struct Bf16Weights : UnscaledWeights {
  static constexpr bool kDecoded = false;

  static VK_INLINE const char* tiles(const PackedStep& w, char*) { return w.codes; }
};

struct Fp16Weights : UnscaledWeights {
  static VK_INLINE const char* tiles(const PackedStep& w, char* buffer) {
    return fill_plane(buffer, [&](int row, int column) {
      const Fp16* first = reinterpret_cast<const Fp16*>(w.codes + row * kStepBytes) + column;
      return widen(read<u16v>(first)) | widen(read<u16v>(first + kPanelWidth)) << 16;
    });
  }
};

// fp16, for the bf16 instruction.
struct SplitWeights : UnscaledWeights {
  static constexpr int kPlanes = 2;

  static VK_INLINE const char* tiles(const PackedStep& w, char* buffer) {
    return fill_plane(buffer, [&](int row, int column) {
      const Fp16* at = reinterpret_cast<const Fp16*>(w.codes + row * kStepBytes) + column;
      const Halves first(load(at)), second(load(at + kPanelWidth));
      write(buffer + kPlaneBytes + row * kStepBytes + column * 4, bf16_pair(first.low, second.low));
      return bf16_pair(first.high, second.high);
    });
  }
};

// Decoded to kDtype. No weight is NaN.
template <int64_t kDtype>
struct Fp8Weights {
  static constexpr int kBlockDepth = kLongBlock, kPlanes = 1;
  static constexpr bool kDecoded = true;

  static VK_INLINE const char* tiles(const PackedStep& w, char* buffer) {
    return fill_plane(buffer, [&](int row, int column) {
      const char* codes = w.codes + (row * kPanelWidth + column) * 2;
      if (kDtype == kBf16) return load_e4m3_as_bf16(codes);
      // fp16's subnormals line up with a code's, if it stands for 1/256 of the weight.
      return (u32v)(load_signed_bytes_as_words(codes) << 7 & 0xBF80);
    });
  }

  struct Scaling {
    f32v scales;

    VK_INLINE Scaling(const PackedStep& w, int64_t column)
        : scales(load_scales(w.header, w.shape.scale_dtype, column) *
                 (kDtype == kFp16 ? 256.f : 1.f)) {}

    template <class Step>
    VK_INLINE f32v add(f32v running, u32v dot, const Step&, int64_t) const {
      return fma((f32v)dot, scales, running);
    }
  };
};

struct Int8Weights {
  static constexpr int kBlockDepth = kLongBlock, kPlanes = 1;
  static constexpr bool kDecoded = false;

  // A panel may end half way down a tile. The rest of the buffer meets zeros in the input.
  static VK_INLINE const char* tiles(const PackedStep& w, char* buffer) {
    if (w.depth > kChunk) return w.codes;
    return static_cast<char*>(std::memcpy(buffer, w.codes, kChunk * kPanelWidth));
  }

  struct Scaling {
    f32v scales;

    VK_INLINE Scaling(const PackedStep& w, int64_t column)
        : scales(load_scales(w.header, w.shape.scale_dtype, column)) {}

    template <class Step>
    VK_INLINE f32v add(f32v running, u32v dot, const Step& x, int64_t row) const {
      return add_int8_block(running, to_float((i32v)dot), x.negated_sum[row], scales, x.scale[row]);
    }
  };
};

template <class Format>
struct BlockWeights {
  using Codes = typename Format::Codes;
  static constexpr int kBlockDepth = kChunk, kPlanes = 1;
  static constexpr bool kDecoded = Codes::kBits < 8;

  static VK_INLINE const char* tiles(const PackedStep& w, char* buffer) {
    if (!kDecoded) return w.codes;
    const char* const codes = w.codes + w.shape.subheader_bytes;
    const u32v table = Codes::table(w.shape);
    return fill_plane<kQuads>(
        buffer, [&](int row, int column) { return Codes::quad(codes + column * 4, row, table); });
  }

  struct Scaling {
    typename Format::Scaling own;

    VK_INLINE Scaling(const PackedStep& w, int64_t column)
        : own(Format::Scaling::at(w.header, w.codes, w.shape, column)) {}

    template <class Step>
    VK_INLINE f32v add(f32v running, u32v dot, const Step& x, int64_t row) const {
      return own.add(running, {to_float((i32v)(dot + x.factors[row].start(0)))}, x.factors[row]);
    }
  };
};

}  // namespace vk::VK_TIER
