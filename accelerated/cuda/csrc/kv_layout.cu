// The KV layout kernels, and their entry points.
#include "codecs.cuh"

namespace vk {
namespace {

// Quantize-and-scatter, or its inverse, gather.
template <bool kWrite>
struct Recode {
  Shape shape;
  Vectors key, value;
  const int64_t* slots;
  int64_t tokens;

  template <class Args>
  static int start(const Args& a, void* stream) {
    const Recode body{Shape(a), Vectors(a.key, a.key_stride, a.head_dim),
                      Vectors(a.value, a.value_stride, a.head_dim), a.slots, a.tokens};
    return launch(body, body.shape.tasks(a.tokens), body.shape.shared_bytes(), stream);
  }

  VK_STEP void operator()(uint32_t task, uint8_t* shared) const {
    const Tile tile(shape, tokens, task, shared);
    tile.locate([&](int64_t i) { return slots[i]; });
    if constexpr (!kWrite) tile.load();
    VK_NO_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Part& part = i ? shape.value : shape.key;
      with_codec(part, [&](auto codec) {
        if constexpr (kWrite) codec.encode(tile, part, i ? value : key);
        if constexpr (!kWrite) codec.decode(tile, part, i ? value : key);
      });
    }
    if constexpr (kWrite) tile.store();
  }
};

// Between pages, which are head-major, and token-major blocks.
template <bool kImport>
struct Convert {
  Shape shape;
  uint8_t* token_major;
  const int64_t* blocks;
  int64_t tokens;
  int aligned;

  static int start(const KvConvertArgs& a, void* stream) {
    const Shape s(a);
    const Convert body{s, a.token_major, a.blocks, a.count * a.block_size,
                       alignment(a.token_major, s.key.bytes, s.value.bytes, s.parameter_bytes)};
    return launch(body, s.tasks(body.tokens), s.shared_bytes_of_rows(), stream);
  }

  VK_STEP void operator()(uint32_t task, uint8_t* shared) const {
    const CacheArgs& a = shape.cache;
    const Tile tile(shape, tokens, task, shared);
    tile.locate([&](int64_t i) {
      const int64_t block = blocks[i / a.block_size];
      return block < 0 || block >= a.num_blocks ? -1 : block * a.block_size + i % a.block_size;
    });
    const auto copy_field = [&](int in_slot, int in_row, int bytes) {
      copy_rows(tile.tokens, bytes, aligned, [&](int t) {
        const int64_t slot = (tile.first + t) * a.kv_heads + tile.head;
        uint8_t *outside = token_major + slot * shape.slot_bytes + in_slot,
                *held = tile.row(t) + in_row;
        return kImport ? Ends{held, outside} : Ends{outside, held};
      });
    };
    if constexpr (!kImport) tile.load();
    copy_field(0, shape.key.codes_at, shape.key.bytes);
    copy_field(shape.key.bytes, shape.value.codes_at, shape.value.bytes);
    copy_field(shape.key.bytes + shape.value.bytes, shape.key.parameters_at, shape.parameter_bytes);
    if constexpr (kImport) tile.store();
  }
};

// A task copies one piece of one page.
struct Copy {
  static constexpr int kPiece = 16 << 10;
  KvCopyArgs a;
  int64_t page_bytes, pieces;
  int aligned;

  static int start(const KvCopyArgs& a, void* stream) {
    const int64_t bytes = a.block_size * a.kv_heads * Shape(a).slot_bytes;
    const Copy body{a, bytes, ceil_div(bytes, kPiece), alignment(a.pages, a.page_stride, bytes)};
    return launch(body, a.count * body.pieces, 0, stream);
  }

  VK_STEP void operator()(uint32_t task, uint8_t*) const {
    const int64_t source = a.sources[task / pieces], target = a.targets[task / pieces];
    if (source < 0 || source >= a.num_blocks || target < 0 || target >= a.num_blocks) return;
    const int64_t offset = task % pieces * kPiece;
    uint8_t* piece = a.pages + offset;
    copy_rows(1, least(kPiece, page_bytes - offset), aligned, [&](int) {
      return Ends{piece + target * a.page_stride, piece + source * a.page_stride};
    });
  }
};

}  // namespace

VK_EXPORT int vk_cuda_kv_write(const KvWriteArgs* a, void* stream) {
  return Recode<true>::start(*a, stream);
}

VK_EXPORT int vk_cuda_kv_gather(const KvGatherArgs* a, void* stream) {
  return Recode<false>::start(*a, stream);
}

VK_EXPORT int vk_cuda_kv_copy(const KvCopyArgs* a, void* stream) { return Copy::start(*a, stream); }

VK_EXPORT int vk_cuda_kv_export(const KvConvertArgs* a, void* stream) {
  return Convert<false>::start(*a, stream);
}

VK_EXPORT int vk_cuda_kv_import(const KvConvertArgs* a, void* stream) {
  return Convert<true>::start(*a, stream);
}

VK_EXPORT const char* vk_cuda_error(int status) { return describe_error(status); }

VK_EXPORT const char* vk_source_hash() { return VK_SOURCE_HASH; }

}  // namespace vk
