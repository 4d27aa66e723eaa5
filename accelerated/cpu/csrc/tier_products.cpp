// A tier's matrix products. build.py compiles this file once for each tier, with that tier's flags.
#include "entry.h"
#include "ops/ceiling.h"
#include "ops/experts.h"
#include "ops/linear.h"
#ifdef VK_AMX
#include "amx/ceiling.h"
#endif

namespace vk::VK_TIER {

VK_ENTRY(linear, LinearArgs) { return linear(*a, threads); }
VK_ENTRY(experts, ExpertsArgs) { return experts(*a, threads); }

#ifdef VK_AMX
VK_ENTRY(ceiling, CeilingArgs) { return tile_ceiling(*a, threads); }
#else
VK_ENTRY(ceiling, CeilingArgs) { return ceiling(*a, threads); }
#endif

}  // namespace vk::VK_TIER
