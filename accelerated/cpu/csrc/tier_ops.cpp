// The entry points of one ISA tier. build.py compiles this file once for each tier, with that
// tier's flags, and VK_TIER naming both its namespace and its symbols: vk_avx2_linear.
#include "ops/attention.h"
#include "ops/ceiling.h"
#include "ops/experts.h"
#include "ops/kv_write.h"
#include "ops/linear.h"
#include "ops/rms_norm.h"
#include "ops/rope.h"
#include "ops/route.h"
#include "ops/sample.h"

#define VK_PASTE(tier, op) vk_##tier##_##op
#define VK_SYMBOL(tier, op) VK_PASTE(tier, op)
#define VK_ENTRY(op, Args) VK_EXPORT int64_t VK_SYMBOL(VK_TIER, op)(const Args* a, int64_t threads)

namespace vk::VK_TIER {

VK_ENTRY(linear, LinearArgs) {
  return with_half_type(a->dtype, [&](auto t) { return linear<decltype(t)>(*a, threads); });
}

VK_ENTRY(experts, ExpertsArgs) {
  return with_half_type(a->dtype, [&](auto t) { return experts<decltype(t)>(*a, threads); });
}

VK_ENTRY(ceiling, CeilingArgs) { return ceiling(*a, threads); }

// The BF16 instructions change only the matrix products.
#ifndef VK_BF16_DOT

VK_ENTRY(route, RouteArgs) { return route(*a, threads); }

VK_ENTRY(rms_norm, RmsNormArgs) {
  return with_half_type(a->dtype, [&](auto t) { return rms_norm<decltype(t)>(*a, threads); });
}

VK_ENTRY(rope, RopeArgs) {
  return with_half_type(a->dtype, [&](auto t) { return rope<decltype(t)>(*a, threads); });
}

VK_ENTRY(sample, SampleArgs) { return Sample(*a, threads).run(); }

VK_ENTRY(kv_write, KvWriteArgs) { return kv_write(*a, threads); }

VK_ENTRY(attention, AttentionArgs) { return Attention(*a, threads).run(); }

#endif

}  // namespace vk::VK_TIER
