// A tier's other ops. build.py compiles this file once for each tier that has more than products.
#include "entry.h"
#include "ops/attention.h"
#include "ops/delta_rule.h"
#include "ops/kv_write.h"
#include "ops/pointwise.h"
#include "ops/quantize.h"
#include "ops/repack.h"
#include "ops/rms_norm.h"
#include "ops/rope.h"
#include "ops/route.h"
#include "ops/sample.h"
#include "ops/selective_scan.h"
#include "ops/short_conv.h"

namespace vk::VK_TIER {

VK_ENTRY(quantize, QuantizeArgs) { return quantize(*a, threads); }

VK_ENTRY(repack, RepackArgs) { return repack(*a, threads); }

VK_ENTRY(route, RouteArgs) { return route(*a, threads); }

VK_ENTRY(rms_norm, RmsNormArgs) {
  return with_half_type(a->dtype, [&](auto t) { return rms_norm<decltype(t)>(*a, threads); });
}

VK_ENTRY(rope, RopeArgs) {
  return with_half_type(a->dtype, [&](auto t) { return rope<decltype(t)>(*a, threads); });
}

VK_ENTRY(gate, GateArgs) {
  return with_half_type(a->dtype, [&](auto t) { return gate<decltype(t)>(*a, threads); });
}

VK_ENTRY(add, AddArgs) {
  return with_half_type(a->dtype, [&](auto t) {
    using T = decltype(t);
    return a->total_dtype == kFp32 ? add<T, float>(*a, threads) : add<T, T>(*a, threads);
  });
}

VK_ENTRY(softcap, SoftcapArgs) { return softcap(*a, threads); }

VK_ENTRY(reweight, ReweightArgs) { return reweight(*a, threads); }

VK_ENTRY(short_conv, ShortConvArgs) {
  return with_half_type(a->dtype, [&](auto t) { return short_conv<decltype(t)>(*a, threads); });
}

VK_ENTRY(delta_rule, DeltaRuleArgs) {
  return with_half_type(a->dtype, [&](auto t) { return delta_rule<decltype(t)>(*a, threads); });
}

VK_ENTRY(selective_scan, SelectiveScanArgs) {
  return with_half_type(a->dtype, [&](auto t) { return selective_scan<decltype(t)>(*a, threads); });
}

VK_ENTRY(sample, SampleArgs) { return Sample(*a, threads).run(); }

VK_ENTRY(kv_write, KvWriteArgs) { return kv_write(*a, threads); }

VK_ENTRY(latent_write, LatentWriteArgs) { return latent_write(*a, threads); }

VK_ENTRY(attention, AttentionArgs) { return Attention(*a, threads).run(); }

}  // namespace vk::VK_TIER
