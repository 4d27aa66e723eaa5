// VK_TIER names both a tier's namespace and its symbols: vk_avx2_linear.
#pragma once

#include "abi.h"

#define VK_PASTE(tier, op) vk_##tier##_##op
#define VK_SYMBOL(tier, op) VK_PASTE(tier, op)
#define VK_ENTRY(op, Args) VK_EXPORT int64_t VK_SYMBOL(VK_TIER, op)(const Args* a, int64_t threads)
