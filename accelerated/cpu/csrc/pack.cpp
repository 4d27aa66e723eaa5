// Packs row-major weights into the panels that abi.h describes. Every tier reads the same panels.
#define VK_TIER packing
#define VK_LANES 4
#define VK_ISA_HEADER "isa/portable.h"
#include "core/threads.h"

namespace vk::VK_TIER {

constexpr int64_t kRowsPerTask = 16;  // neighbours in a panel, so they fill its cache lines

template <class Unit>
void pack_rows(const PackArgs& a, int64_t first_row, int64_t rows) {
  constexpr int64_t kUnit = sizeof(Unit);
  const char* from[kRowsPerTask];
  char* to[kRowsPerTask];
  for (int64_t r = 0; r < rows; ++r) {
    const int64_t row = first_row + r;
    const int64_t feature = a.first + row / a.run * a.run_stride + row % a.run;
    from[r] = static_cast<const char*>(a.source) + row * a.row_bytes;
    to[r] = static_cast<char*>(a.panels) + feature / kPanelWidth * a.panel_bytes +
            feature % kPanelWidth * kUnit;
  }
  const Unit flip = a.flip;
  const auto copy = [&](int64_t unit, int64_t offset, int64_t bytes)
                        __attribute__((always_inline)) {
                          for (int64_t r = 0; r < rows; ++r) {
                            Unit value = 0;
                            std::memcpy(&value, from[r] + unit * kUnit, bytes);
                            value ^= flip;
                            std::memcpy(to[r] + offset, &value, kUnit);
                          }
                        };
  const int64_t whole = a.row_bytes / kUnit;
  for (int64_t unit = 0; unit < whole; ++unit) copy(unit, a.offsets[unit], kUnit);
  if (a.row_bytes % kUnit) copy(whole, a.offsets[whole], a.row_bytes % kUnit);
}

}  // namespace vk::VK_TIER

VK_EXPORT int64_t vk_pack(const vk::PackArgs* a, int64_t threads) {
  using namespace vk::VK_TIER;
  const auto pack = a->unit == 4   ? pack_rows<uint32_t>
                    : a->unit == 2 ? pack_rows<uint16_t>
                                   : pack_rows<uint8_t>;
  const int64_t tasks = ceil_div(a->rows, kRowsPerTask);
  parallel_for(tasks, kRowsPerTask * a->row_bytes, threads, [&](int64_t task, int) {
    pack(*a, task * kRowsPerTask, min(kRowsPerTask, a->rows - task * kRowsPerTask));
  });
  return vk::kOk;
}
