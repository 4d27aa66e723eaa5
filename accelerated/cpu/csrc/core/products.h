// The product that this tier runs for each weight format.
#pragma once

#include "core/matmul.h"
#include "core/scaled.h"
#include "core/steps.h"
#ifdef VK_AMX
#include "amx/product.h"
#endif
#if VK_LANES == 8 && !defined(VK_VNNI)
#include "core/fp8_streams.h"
#include "core/term_product.h"
#endif

namespace vk::VK_TIER {

#if VK_LANES == 8 && !defined(VK_VNNI)
// Unpacking int4 once pays only for more than four tiles.
constexpr int kInt4FewRows = 4 * kTileRows;
using Int4Product =
    ByRows<kInt4FewRows, Tiled<ScaledMicro<Int4Step, true>>, TermProduct<Int4Terms, kInt4FewRows>>;
using Fp8Product = Tiled<Fp8Micro>;
using Mxfp4Product = TermProduct<Mxfp4Terms>;
#else
using Int4Product = Tiled<ScaledMicro<Int4Step, true>>;
using Fp8Product = Tiled<ScaledMicro<Fp8Step, false>>;
using Mxfp4Product = Tiled<ScaledMicro<Mxfp4Step, false>>;
#endif

template <class T>
struct Named {
  using Product = T;
};

// Calls body(Named<Product>) with the product for `a.code` and activations of `dtype`, or refuses
// what this tier was not built for.
template <class Body>
int64_t with_product(const WeightArgs& a, [[maybe_unused]] int64_t dtype, Body body) {
#if defined(VK_AMX_FP16)
  using Input = VerbatimInput<kFp16>;
  if (a.code == kFp16) return body(Named<TileProduct<Input, Fp16Weights>>{});
  if (a.code == kE4M3 && dtype == kFp16)
    return body(Named<TileProduct<Input, Fp8Weights<kFp16>>>{});
#elif defined(VK_AMX)
  const auto with_either_input = [&](auto weights) {
    return dtype == kBf16 ? body(Named<TileProduct<VerbatimInput<kBf16>, decltype(weights)>>{})
                          : body(Named<TileProduct<SplitInput, decltype(weights)>>{});
  };
  if (a.code == kInt8) return body(Named<IntegerProduct<8>>{});
  if (a.code == kInt4) return body(Named<IntegerProduct<4>>{});
  if (a.code == kBf16) return body(Named<TileProduct<VerbatimInput<kBf16>, Bf16Weights>>{});
  if (a.code == kFp16) return body(Named<TileProduct<SplitInput, SplitWeights>>{});
  if (a.code == kE4M3) return with_either_input(Fp8Weights<kBf16>{});
  if (a.code == kMxfp4) return with_either_input(Mxfp4Weights{});
#elif defined(VK_BF16_DOT)
  if (dtype != kBf16) return kBadIndex;
  if (a.code == kBf16) return body(Named<Tiled<PlainMicro<Bf16PairStep>>>{});
  if (a.code == kE4M3) return body(Named<Tiled<ScaledMicro<Fp8PairStep, false>>>{});
  if (a.code == kMxfp4) return body(Named<Tiled<ScaledMicro<Mxfp4PairStep, false>>>{});
#else
  if (a.code == kInt8) return body(Named<Tiled<ScaledMicro<Int8Step, true>>>{});
  if (a.code == kInt4) return body(Named<Int4Product>{});
#ifndef VK_VNNI
  if (a.code == kBf16) return body(Named<Tiled<PlainMicro<Bf16Step>>>{});
  if (a.code == kFp16) return body(Named<Tiled<PlainMicro<Fp16Step>>>{});
  if (a.code == kE4M3) return body(Named<Fp8Product>{});
  if (a.code == kMxfp4) return body(Named<Mxfp4Product>{});
#endif
#endif
  return kBadIndex;
}

}  // namespace vk::VK_TIER
