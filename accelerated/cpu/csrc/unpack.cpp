// Reads single rows back out of panels, as an embedding that shares the LM head's weights needs.
#define VK_TIER unpacking
#define VK_LANES 4
#define VK_ISA_HEADER "isa/portable.h"
#include "core/block_formats.h"
#include "core/steps.h"
#include "core/threads.h"

namespace vk::VK_TIER {

// Calls body(header, block, weights) to fill in kChunk weights of the row at a time.
template <class Body>
void for_chunks(const UnpackArgs& a, const PanelShape& shape, int64_t row, Body body) {
  const WeightArgs& w = *a.matrices;
  const int64_t panel = (a.matrix * w.out_features + a.features[row]) / kPanelWidth;
  BlockCursor at({shape, static_cast<const char*>(w.panels) + panel * shape.bytes, 0, shape.depth});
  for (int64_t k = 0; k < w.in_features; k += kChunk, at.codes += kChunk * shape.depth_bytes) {
    at.enter(shape, kChunk);
    float weights[kChunk];
    body(at.header, at.codes, weights);
    std::memcpy(a.out + row * w.in_features + k, weights,
                min(kChunk, w.in_features - k) * sizeof(float));
  }
}

template <class Step>
void unpack_floats(const UnpackArgs& a, int64_t row) {
  const PanelShape shape(*a.matrices);
  const int64_t feature = a.features[row] % kPanelWidth, lane = feature % kLanes;
  const int64_t pair = feature / (2 * kLanes) * 2 * kLanes, c = feature / kLanes % 2;
  for_chunks(a, shape, row, [&](const char* header, const char* codes, float* weights) {
    const float scale =
        shape.header_bytes ? load_scales(header, shape.scale_dtype, feature - lane)[lane] : 1;
    for (int k = 0; k < kChunk; k += Step::kStepDepth, codes += kStepBytes) {
      VK_UNROLL
      for (int i = 0; i < Step::kStepDepth; ++i)
        weights[k + i] = Step::decode(codes, i, pair, c)[lane] * Step::kGain * scale;
    }
  });
}

template <class Format>
void unpack_integers(const UnpackArgs& a, int64_t row) {
  using Codes = typename Format::Codes;
  const PanelShape shape(*a.matrices);
  const int64_t feature = a.features[row] % kPanelWidth, lane = feature % kLanes;
  for_chunks(a, shape, row, [&](const char* header, const char* block, float* weights) {
    const auto scaling = Format::Scaling::at(header, block, shape, feature - lane);
    const char* const codes = block + shape.subheader_bytes + (feature - lane) * 4;
    for_tile<kQuads, 4>([&](int i, int byte) {
      const uint8_t value = Codes::quad(codes, i, Codes::table(shape))[lane] >> 8 * byte;
      weights[depth_of(Codes::kBits, i, byte)] =
          scaling.weight(value, i * Format::kParts / kQuads, lane, shape);
    });
  });
}

}  // namespace vk::VK_TIER

VK_EXPORT int64_t vk_unpack(const vk::UnpackArgs* a, int64_t threads) {
  using namespace vk;
  using namespace vk::VK_TIER;
  const WeightArgs& w = *a->matrices;
  for (int64_t row = 0; row < a->rows; ++row)
    if (a->features[row] < 0 || a->features[row] >= w.out_features) return kBadIndex;
  const auto unpack =
      w.code == kBf16   ? unpack_floats<Bf16Step>
      : w.code == kFp16 ? unpack_floats<Fp16Step>
      : w.code == kE4M3
          ? unpack_floats<Fp8Step>
          : with_block_format(w, [](auto f) { return &unpack_integers<decltype(f)>; });
  parallel_for(a->rows, w.in_features, threads, [&](int64_t row, int) { unpack(*a, row); });
  return kOk;
}
