// The product that this tier runs for each weight format.
#pragma once

#include "core/scaled.h"
#include "core/steps.h"

namespace vk::VK_TIER {

// Calls body with the product for `a.code`, or refuses a code that this tier was not built for.
template <class Body>
int64_t with_product(const WeightArgs& a, Body body) {
#ifdef VK_BF16_DOT
  if (a.code == kBf16) return body(Tiled<PlainMicro<Bf16DotStep>>{});
#else
  if (a.code == kInt8) return body(Tiled<ScaledMicro<Int8Step, true>>{});
  if (a.code == kInt4) return body(Tiled<ScaledMicro<Int4Step, true>>{});
#ifndef VK_VNNI
  if (a.code == kBf16) return body(Tiled<PlainMicro<Bf16Step>>{});
  if (a.code == kFp16) return body(Tiled<PlainMicro<Fp16Step>>{});
  if (a.code == kE4M3) return body(Tiled<ScaledMicro<Fp8Step, false>>{});
  if (a.code == kMxfp4) return body(Tiled<ScaledMicro<Mxfp4Step, false>>{});
#endif
#endif
  return kBadIndex;
}

}  // namespace vk::VK_TIER
