// A tier's matrix products. build.py compiles this file once for each tier, with that tier's flags.
#include "core/products.h"
#include "entry.h"
#include "ops/ceiling.h"
#include "ops/experts.h"
#include "ops/linear.h"
#ifdef VK_AMX
#include "amx/ceiling.h"
#endif

namespace vk::VK_TIER {

VK_ENTRY(linear, LinearArgs) {
  return with_product(*a, a->dtype,
                      [&](auto p) { return linear<typename decltype(p)::Product>(*a, threads); });
}

VK_ENTRY(experts, ExpertsArgs) {
  return with_product(*a, a->dtype,
                      [&](auto p) { return experts<typename decltype(p)::Product>(*a, threads); });
}

#ifdef VK_AMX
VK_ENTRY(ceiling, CeilingArgs) { return tile_ceiling(*a, threads); }
#else
VK_ENTRY(ceiling, CeilingArgs) { return ceiling(*a, threads); }
#endif

}  // namespace vk::VK_TIER
