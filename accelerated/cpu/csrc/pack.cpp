// Packs row-major weights into the panels that abi.h describes. Every tier reads the same panels.
#include <algorithm>
#include <cstring>

#include "abi.h"

namespace vk {
namespace {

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
  const auto copy = [&](int64_t unit, int64_t offset, auto bytes) {
    for (int64_t r = 0; r < rows; ++r) {
      Unit value = 0;
      std::memcpy(&value, from[r] + unit * kUnit, bytes);
      value ^= flip;
      std::memcpy(to[r] + offset, &value, kUnit);
    }
  };
  const int64_t whole = a.row_bytes / kUnit;
  for (int64_t unit = 0; unit < whole; ++unit)
    copy(unit, a.offsets[unit], std::integral_constant<int64_t, kUnit>{});
  if (a.row_bytes % kUnit) copy(whole, a.offsets[whole], a.row_bytes % kUnit);
}

}  // namespace
}  // namespace vk

VK_EXPORT int64_t vk_pack(const vk::PackArgs* args, int64_t threads) {
  const auto pack = args->unit == 4   ? vk::pack_rows<uint32_t>
                    : args->unit == 2 ? vk::pack_rows<uint16_t>
                                      : vk::pack_rows<uint8_t>;
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t row = 0; row < args->rows; row += vk::kRowsPerTask)
    pack(*args, row, std::min(vk::kRowsPerTask, args->rows - row));
  return vk::kOk;
}
