// A tier's matrix products. build.py compiles this file once for each tier, with that tier's flags.
#include "core/products.h"
#include "entry.h"
#include "ops/ceiling.h"
#include "ops/experts.h"
#include "ops/linear.h"

namespace vk::VK_TIER {

VK_ENTRY(linear, LinearArgs) {
  return with_product(*a, [&](auto p) { return linear<decltype(p)>(*a, threads); });
}

VK_ENTRY(experts, ExpertsArgs) {
  return with_product(*a, [&](auto p) { return experts<decltype(p)>(*a, threads); });
}

VK_ENTRY(ceiling, CeilingArgs) { return ceiling(*a, threads); }

}  // namespace vk::VK_TIER
