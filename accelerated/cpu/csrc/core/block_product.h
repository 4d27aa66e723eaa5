// The product of the block formats, for Matmul. It decodes one block of one panel at a time, and
// multiplies every row by that, so decoding costs the same for any number of rows.
#pragma once

#include "core/block_formats.h"

namespace vk::VK_TIER {

template <class Format>
class BlockProduct {
  using Codes = typename Format::Codes;
  using Scaling = typename Format::Scaling;
  using D = Dot<Codes::kHighest>;
  using Vector = typename D::Vector;

  static constexpr int kParts = Format::kParts, kPartQuads = kQuads / kParts;
  static constexpr int kRun = D::kRun ? min(D::kRun, kPartQuads) : kPartQuads;
  // Whether a block's decoded weights, for two vectors of output features, stay in registers.
  static constexpr bool kHeld = 2 * kQuads * D::kOperands <= kRegisters / 2 && kMemoryOperands;

 public:
  // Sums that are taken in several runs need a second set of registers.
  static constexpr int64_t kRowStep = (kHeld ? 4 : 6) / (kRun < kQuads ? 2 : 1);
  static constexpr int64_t kBlockRows = 48, kStreamRows = kBlockRows;

  // Activations are staged as [depth / kChunk][rows] of Row.
  static int64_t staged_bytes(int64_t depth) { return depth / kChunk * kBlockRows * sizeof(Row); }

  template <class T>
  static void stage(char* block, StagedRow row, const PanelShape& shape, const T* x,
                    int64_t width) {
    Row* to = reinterpret_cast<Row*>(block) + row.index;
    for (int64_t k = 0; k < shape.depth; k += kChunk, to += row.count) {
      const IntegerBlock<kChunk> integers(x + k, width - k);
      stage_integers<Codes::kBits>(to->values, integers.codes);
      to->factors.set(integers, shape);
    }
  }

  // Sets each stream's sums to the products of its whole panel.
  static void stream(const char* block, int64_t rows, const PanelShape& shape,
                     const Streams& streams) {
    for (int s = 0; s < streams.count; ++s)
      std::memset(streams.sums[s], 0, rows * kPanelWidth * sizeof(float));
    const Row* x = reinterpret_cast<const Row*>(block);
    if (rows > kFewRows) return many(x, rows, shape, streams);
    with_constant<kFewRows>(rows, [&](auto r) { few<decltype(r)::value>(x, shape, streams); });
  }

 private:
  // One tile gains nothing by storing its weights. Floats would take too long to compile so often.
  static constexpr int kFewRows = kHeld || D::kOperands == 4 ? 2 : kRowStep;

  struct Row {
    typename D::Staged values[kChunk];
    typename Format::Factors factors;
  };

  // Calls body(x, quad, scaling, sums) for C vectors of output features of each block of each
  // stream. quad(i, c) decodes those of vector c, and scaling(to) those of them all.
  template <int C, class Body>
  static VK_INLINE void for_blocks(const Row* x, int64_t rows, const PanelShape& whole,
                                   const Streams& streams, Body body) {
    // The lines of a block and its headers that each C vectors prefetch.
    constexpr int kLines =
        ceil_div((Codes::kBits + 1) * kStepBytes / kCacheLine * C, kPanelVectors);
    const PanelShape shape = whole;
    const u32v table = Codes::table(shape);
    const char* const first = streams.panels[0];
    // Where memory sets the pace, a short lead is faster. Where arithmetic does, a whole block.
    const bool light =
        rows <= 2 && Codes::kBits % 4 == 0 && !Codes::kTable && !shape.subheader_bytes;
    const int64_t lead =
        max(streams.lead(), light ? 0 : (Codes::kBits + Codes::kTable) * kStepBytes);
    BlockCursor w({shape, first, 0, shape.depth});
    for (int64_t k = 0; k < shape.depth; k += kChunk, x += rows) {
      w.enter(shape, kChunk);
      const int64_t header = w.header - first, block = w.codes - first;
      w.codes += kChunk * shape.depth_bytes;
      for (int s = 0; s < streams.count; ++s) {
        const char* const panel = streams.panels[s];
        const char* ahead = panel + block + lead;
#pragma GCC unroll 1
        for (int64_t column = 0; column < kPanelWidth;
             column += C * kLanes, ahead += kLines * kCacheLine) {
          const char* const codes = opaque(panel + block + shape.subheader_bytes + column * 4);
          const auto quad = [&](int i, int c) __attribute__((always_inline)) {
            if (!c) {  // prefetches in a burst are slower
              VK_UNROLL
              for (int line = i * kLines / kQuads; line < (i + 1) * kLines / kQuads; ++line)
                __builtin_prefetch(opaque(ahead) + line * kCacheLine, 0, 3);
            }
            return Codes::quad(codes + c * kLanes * 4, i, table);
          };
          const auto scaling = [&](Scaling(&to)[C]) __attribute__((always_inline)) {
            Scaling::load(to, panel + header, panel + block, shape, column);
          };
          body(x, quad, scaling, streams.sums[s] + column);
        }
      }
    }
  }

  // Multiplies each quad as it is decoded.
  template <int R>
  static VK_OUTLINE void few(const Row* rows, const PanelShape& shape, const Streams& streams) {
    constexpr int C = R == 1 ? min(4, kPanelVectors) : 2;
    for_blocks<C>(
        rows, R, shape, streams,
        [](const Row* x, auto quad, auto scaling, float* sums) __attribute__((always_inline)) {
          const auto decode = [&](int i, int c, Vector* to)
                                  __attribute__((always_inline)) { split(quad(i, c), to); };
          add_rows<R, C>(sums, x, decode, scaling);
        });
  }

  static VK_OUTLINE void many(const Row* rows, int64_t count, const PanelShape& shape,
                              const Streams& streams) {
    const auto body = [&](const Row* x, auto quad, auto scaling,
                          float* sums) __attribute__((always_inline)) {
      Vector decoded[kQuads][2][D::kOperands];
      for_tile<kQuads, 2>([&](int i, int c) { split(quad(i, c), decoded[i][c]); });
      Scaling both[2];
      scaling(both);
      const auto decode = [&](int i, int c, Vector* to) __attribute__((always_inline)) {
        VK_UNROLL
        for (int o = 0; o < D::kOperands; ++o) to[o] = decoded[i][c][o];
      };
      const auto add = [&](auto r) __attribute__((always_inline)) {
        constexpr int R = decltype(r)::value;
        if constexpr (!kHeld) in_memory(decoded), in_memory(both);
        add_rows<R, 2>(sums, x, decode, [&](Scaling(&to)[2]) { to[0] = both[0], to[1] = both[1]; });
        x += R, sums += R * kPanelWidth;
      };
      int64_t left = count;
      for (; left >= kRowStep; left -= kRowStep) add(Constant<kRowStep>{});
      // The rest by its binary digits, which keeps the code small.
      if (kRowStep > 4 && left & 4) add(Constant<4>{});
      if (kRowStep > 2 && left & 2) add(Constant<2>{});
      if (left & 1) add(Constant<1>{});
    };
    for_blocks<2>(rows, count, shape, streams, body);
  }

  static VK_INLINE void split(u32v quad, Vector* operands) {
    VK_UNROLL
    for (int o = 0; o < D::kOperands; ++o) operands[o] = in_register(D::operand(quad, o));
  }

  // Adds one block's products to the sums of R rows by C vectors.
  template <int R, int C, class Decode, class ScalingOf>
  static VK_INLINE void add_rows(float* sums, const Row* x, Decode decode, ScalingOf scaling) {
    f32v dots[R][C][kParts];
    VK_UNROLL
    for (int part = 0; part < kParts; ++part) {
      [[maybe_unused]] u32v totals[R][C];
      VK_UNROLL
      for (int run = 0; run < kPartQuads; run += kRun) {
        typename D::Sum tile[R][C] = {};
        if constexpr (!D::kRun)
          for_tile<R, C>([&](int r, int c) { tile[r][c] = D::start(x[r].factors.start(part)); });
        add_run(tile, x, part * kPartQuads + run, decode);
        for_tile<R, C>([&](int r, int c) __attribute__((always_inline)) {
          if constexpr (D::kRun) {
            totals[r][c] =
                in_turn(D::widened(tile[r][c]) + (run ? totals[r][c] : x[r].factors.start(part)));
            dots[r][c][part] = D::total(totals[r][c]);
          } else {
            dots[r][c][part] = D::total(tile[r][c]);
          }
        });
      }
    }
    Scaling own[C];  // only now, as the loops above need every register
    scaling(own);
    VK_UNROLL
    for (int r = 0; r < R; ++r) {
      const typename Format::Factors factors = x[r].factors;
      VK_UNROLL
      for (int c = 0; c < C; ++c)
        store(sum_at(sums, r, c), own[c].add(load(sum_at(sums, r, c)), dots[r][c], factors));
    }
  }

  template <int R, int C, class Decode>
  static VK_INLINE void add_run(typename D::Sum (&tile)[R][C], const Row* x, int first,
                                Decode decode) {
    if constexpr (D::kPairsRows) {
      D::pair(tile);
      for_tile<kRun / 2, 1>([&](int two, int) __attribute__((always_inline)) {
        const auto quad = [&](int i, int c) __attribute__((always_inline)) {
          Vector weights;
          decode(first + 2 * two + i, c, &weights);
          return weights;
        };
        D::add_two(tile, x->values + 4 * (first + 2 * two), sizeof(Row), quad);
      });
      D::unpair(tile);
    } else {
      VK_UNROLL
      for (int i = 0; i < kRun; ++i) add_quad(tile, x, first + i, decode);
    }
  }

  template <int R, int C, class Decode>
  static VK_INLINE void add_quad(typename D::Sum (&tile)[R][C], const Row* x, int i,
                                 Decode decode) {
    Vector weights[C][D::kOperands];
    VK_UNROLL
    for (int c = 0; c < C; ++c) decode(i, c, weights[c]);
    for_tile<D::kOperands, R>([&](int o, int r) __attribute__((always_inline)) {
      const Vector values = broadcast<Vector>(x[r].values + 4 * i + 4 / D::kOperands * o);
      VK_UNROLL
      for (int c = 0; c < C; ++c) tile[r][c] = in_turn(D::add(values, weights[c][o], tile[r][c]));
    });
  }
};

}  // namespace vk::VK_TIER
