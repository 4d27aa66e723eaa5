// Packs row-major weights into the panels that abi.h describes. Every tier reads the same panels.
#include <algorithm>
#include <cstring>

#include "abi.h"

namespace vk {
namespace {

constexpr int64_t kRowsPerTask = 16;  // neighbours in a panel, so they fill its cache lines
constexpr int64_t kElementBytes = 2;

// kRun elements along the depth stay together.
template <int64_t kRun>
void pack_rows(const PackArgs& a, int64_t first_row, int64_t rows) {
  constexpr int64_t kRunBytes = kRun * kElementBytes;
  const int64_t depth = (a.in_features + kChunk - 1) / kChunk * kChunk;
  const char* from[kRowsPerTask];
  char* to[kRowsPerTask];
  for (int64_t r = 0; r < rows; ++r) {
    const int64_t row = first_row + r;
    const int64_t feature = a.first + row / a.run * a.run_stride + row % a.run;
    const int64_t panel = feature / kPanelWidth, column = feature % kPanelWidth;
    from[r] = static_cast<const char*>(a.source) + row * a.source_stride * kElementBytes;
    to[r] = static_cast<char*>(a.panels) + panel * depth * kPanelWidth * kElementBytes +
            column * kRunBytes;
  }
  const int64_t runs = a.in_features / kRun;
  for (int64_t start = 0; start < runs; start += kChunk) {
    const int64_t end = std::min(runs, start + kChunk);
    for (int64_t r = 0; r < rows; ++r)
      for (int64_t i = start; i < end; ++i)
        std::memcpy(to[r] + i * kPanelWidth * kRunBytes, from[r] + i * kRunBytes, kRunBytes);
  }
  if (a.in_features % kRun)
    for (int64_t r = 0; r < rows; ++r)
      std::memcpy(to[r] + runs * kPanelWidth * kRunBytes, from[r] + runs * kRunBytes,
                  kElementBytes);
}

}  // namespace
}  // namespace vk

VK_EXPORT int64_t vk_pack(const vk::PackArgs* args, int64_t threads) {
  const auto pack = args->dtype == vk::kBf16 ? vk::pack_rows<2> : vk::pack_rows<1>;
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t row = 0; row < args->rows; row += vk::kRowsPerTask)
    pack(*args, row, std::min(vk::kRowsPerTask, args->rows - row));
  return vk::kOk;
}
