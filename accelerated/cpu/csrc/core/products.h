// The product that this tier runs for each weight format.
#pragma once

#include "core/block_product.h"
#include "core/matmul.h"
#include "core/scaled.h"
#include "core/steps.h"
#ifdef VK_AMX
#include "amx/product.h"
#endif
#ifdef VK_FP16_THROUGH_MEMORY
#include "core/fp8_streams.h"
#endif

namespace vk::VK_TIER {

#ifdef VK_FP16_THROUGH_MEMORY
using Fp8Product = Tiled<Fp8Micro>;
#else
using Fp8Product = Tiled<ScaledMicro<Fp8Step, false>>;
#endif
using Int8Product = Tiled<ScaledMicro<Int8Step, true>>;

// For activations of `dtype`. Null if this tier was not built for it.
inline const Product* product_for(const WeightArgs& a, [[maybe_unused]] int64_t dtype) {
#if defined(VK_AMX_FP16)
  using Input = VerbatimInput<kFp16>;
  if (a.code == kFp16) return product<TileProduct<Input, Fp16Weights>>();
  if (a.code == kE4M3 && dtype == kFp16) return product<TileProduct<Input, Fp8Weights<kFp16>>>();
#elif defined(VK_AMX)
  // Integer sums are exact, so VNNI gives the same bits as tiles. It needs fewer cycles for up to 4
  // rows of int8, or 8 of a block format, whose tiles are half empty and are stored four times as
  // often. For blocks in two parts it always does.
  if (a.code == kInt8)
    return product<ByRows<4, Int8Product, TileProduct<Int8Input, Int8Weights>>>();
  if (a.code == kBlocks)
    return with_block_format(a, [](auto format) {
      using F = decltype(format);
      if constexpr (F::kParts > 1) {
        return product<BlockProduct<F>>();
      } else {
        return product<ByRows<8, BlockProduct<F>, TileProduct<BlockInput<F>, BlockWeights<F>>>>();
      }
    });
  if (a.code == kBf16) return product<TileProduct<VerbatimInput<kBf16>, Bf16Weights>>();
  if (a.code == kFp16) return product<TileProduct<SplitInput, SplitWeights>>();
  if (a.code == kE4M3)
    return dtype == kBf16 ? product<TileProduct<VerbatimInput<kBf16>, Fp8Weights<kBf16>>>()
                          : product<TileProduct<SplitInput, Fp8Weights<kBf16>>>();
#elif defined(VK_BF16_DOT)
  if (dtype != kBf16) return nullptr;
  if (a.code == kBf16) return product<Tiled<PlainMicro<Bf16PairStep>>>();
  if (a.code == kE4M3) return product<Tiled<ScaledMicro<Fp8PairStep, false>>>();
#else
  if (a.code == kInt8) return product<Int8Product>();
  if (a.code == kBlocks)
    return with_block_format(a, [](auto f) { return product<BlockProduct<decltype(f)>>(); });
#ifndef VK_BYTE_DOT
  if (a.code == kBf16) return product<Tiled<PlainMicro<Bf16Step>>>();
  if (a.code == kFp16) return product<Tiled<PlainMicro<Fp16Step>>>();
  if (a.code == kE4M3) return product<Fp8Product>();
#endif
#endif
  return nullptr;
}

}  // namespace vk::VK_TIER
