// Reads single rows back out of panels, as an embedding that shares the LM head's weights needs.
#define VK_TIER unpacking
#define VK_LANES 4
#define VK_ISA_HEADER "isa/portable.h"
#include "core/scaled.h"
#include "core/steps.h"

namespace vk::VK_TIER {

template <class Step, bool kScaled, bool kInteger = false>
void unpack_row(const UnpackArgs& a, int64_t row) {
  const PanelShape shape(a, a.in_features, a.panel_bytes);
  const int64_t feature = a.features[row], lane = feature % kLanes;
  const int64_t pair = feature % kPanelWidth / (2 * kLanes) * 2 * kLanes, c = feature / kLanes % 2;
  const char* at = static_cast<const char*>(a.panels) + feature / kPanelWidth * shape.bytes;
  float* out = a.out + row * a.in_features;
  for (int64_t first = 0; first < a.in_features; first += shape.group) {
    const int64_t end = min(a.in_features, first + shape.group), column = pair + c * kLanes;
    const float scale = kScaled ? load_scales(at, shape.scale_dtype, column)[lane] : 1;
    const float zero = kInteger ? load_zero_points<Step::kBits>(at, shape, column)[lane] : 0;
    at += shape.header_bytes;
    for (int64_t k = first; k < end; k += Step::kStepDepth, at += kStepBytes) {
      VK_UNROLL
      for (int i = 0; i < Step::kStepDepth; ++i)
        if (k + i < end)
          out[k + i] = (Step::decode(at, i, pair, c)[lane] - zero) * Step::kGain * scale;
    }
  }
}

}  // namespace vk::VK_TIER

VK_EXPORT int64_t vk_unpack(const vk::UnpackArgs* a, int64_t threads) {
  using namespace vk;
  using namespace vk::VK_TIER;
  for (int64_t row = 0; row < a->rows; ++row)
    if (a->features[row] < 0 || a->features[row] >= a->out_features) return kBadIndex;
  const auto unpack = a->code == kBf16    ? unpack_row<Bf16Step, false>
                      : a->code == kFp16  ? unpack_row<Fp16Step, false>
                      : a->code == kE4M3  ? unpack_row<Fp8Step, true>
                      : a->code == kMxfp4 ? unpack_row<Mxfp4Step, true>
                      : a->code == kInt8  ? unpack_row<IntegersAsFloatsStep<8>, true, true>
                                          : unpack_row<IntegersAsFloatsStep<4>, true, true>;
#pragma omp parallel for num_threads(threads) if (a->rows > 1)
  for (int64_t row = 0; row < a->rows; ++row) unpack(*a, row);
  return kOk;
}
