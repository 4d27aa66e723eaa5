// The product of 4-bit weights on AVX2, for Matmul. It takes a block of one panel at a time, and
// multiplies it by that block's terms (terms.h) with byte instructions. Each term's exact sum is
// scaled and added to its row, in an order that the other rows do not change.
#pragma once

#include "core/steps.h"
#include "core/terms.h"

namespace vk::VK_TIER {

// It is given more than kFewRows rows at a time.
template <class Format, int kFewRows = 0>
class TermProduct {
 public:
  static constexpr int64_t kRowStep = kTileRows / Format::kLeast;
  static constexpr int64_t kBlockRows = 48, kStreamRows = kBlockRows;

  static int64_t staged_bytes(int64_t depth) { return depth / kChunk * sizeof(Terms); }

  // Row 0 must come first. Every row's first term comes before any second one, and the rarer ones
  // last: side by side, a row's terms would wait for each other's stores.
  template <class T>
  static void stage(char* block, StagedRow row, int64_t depth, const T* x, int64_t width) {
    const int64_t sums = row.index * kPanelWidth;
    Terms* to = reinterpret_cast<Terms*>(block);
    for (int64_t k = 0; k < depth; k += kChunk, ++to) {
      if (!row.index) {
        to->count = Format::kLeast * row.count;
        to->unsplit_count = 0;
      }
      Term terms[Format::kMost];
      int count = Format::split(terms, x + k, width - k);
      if (!Format::kAlwaysSplits && !count) {
        to->unsplit[to->unsplit_count++] = {x + k, widen_block<T>, width - k, sums};
        for (; count < Format::kLeast; ++count) terms[count] = {};
      }
      for (int i = 0; i < count; ++i) {
        terms[i].sums = sums;
        to->terms[i < Format::kLeast ? i * row.count + row.index : to->count++] = terms[i];
      }
    }
  }

  // Sets each stream's sums to the products of its whole panel.
  static VK_OUTLINE void stream(const char* block, int64_t rows, const PanelShape& whole,
                                const Streams& streams) {
    for (int s = 0; s < streams.count; ++s)
      std::memset(streams.sums[s], 0, rows * kPanelWidth * sizeof(float));
    const PanelShape shape = whole;
    const char* const first = streams.panels[0];
    const int64_t lead = streams.lead();
    const Terms* x = reinterpret_cast<const Terms*>(block);
    BlockCursor w({shape, first, 0, shape.depth});
    for (int64_t k = 0; k < shape.depth; k += kChunk, w.codes += kTurnBytes, ++x) {
      w.enter(shape, kChunk);
      const int64_t header = w.header - first, codes = w.codes - first;
      if (kFewRows >= kTileRows || x->count > kTileRows) {
        many(*x, {whole, streams, header, codes, lead});
      } else if (rows == 1) {
        few<Format::kMost, true>(*x, {shape, streams, header, codes, lead});
      } else {
        few<kTileRows, false>(*x, {shape, streams, header, codes, lead});
      }
      if constexpr (!Format::kAlwaysSplits)
        if (x->unsplit_count) add_unsplit(*x, {whole, streams, header, codes, lead});
    }
  }

 private:
  static constexpr int kPasses = 2 * kTurnSteps;

  template <class T>
  static void widen_block(float* to, const void* x, int64_t width) {
    for (int i = 0; i < kChunk; i += kLanes)
      store(to + i, load(static_cast<const T*>(x) + i, width - i));
  }

  // A block of a row that has no terms.
  struct Unsplit {
    const void* x;
    void (*widen)(float*, const void*, int64_t);
    int64_t width, sums;
  };

  // One block of all the rows.
  struct Terms {
    int64_t count, unsplit_count;
    Term terms[kBlockRows * Format::kMost];
    Unsplit unsplit[Format::kAlwaysSplits ? 1 : kBlockRows];
  };

  // Of C vectors of output features.
  template <int C>
  struct Header {
    f32v scales[C], zeros[C];
  };

  // The same block of each stream's panel.
  struct Turn {
    const PanelShape& shape;
    const Streams& streams;
    int64_t header, codes, lead;

    // Calls body(weights, header, sums) for C vectors of output features at a time.
    template <int C, class Body>
    VK_INLINE void for_columns(Body body) const {
      for (int s = 0; s < streams.count; ++s) {
        const char* const panel = streams.panels[s];
        __builtin_prefetch(panel + codes + lead - kCacheLine, 0, 3);  // for the header
#pragma GCC unroll 1
        for (int64_t column = 0; column < kPanelWidth; column += C * kLanes) {
          prefetch_step<kTurnSteps * C>(opaque(panel + codes + lead + column * 4 * kTurnSteps));
          Header<C> h;
          VK_UNROLL
          for (int c = 0; c < C; ++c)
            Format::decode_header(h.scales[c], h.zeros[c], panel + header, shape,
                                  column + c * kLanes);
          const auto weights = [w = opaque(panel + codes + column * 4)](int pass, int c) {
            return Format::weights(Int4Step::decode(w + pass / 2 * kStepBytes, pass % 2, 0, c));
          };
          body(weights, h, streams.sums[s] + column);
        }
      }
    }
  };

  // For terms that fit in one tile.
  template <int kMost, bool kOneRow>
  static VK_INLINE void few(const Terms& x, const Turn& turn) {
    with_constant<kMost>(x.count, [&](auto r) __attribute__((always_inline)) {
      constexpr int R = decltype(r)::value;
      turn.template for_columns<(R <= 2 ? 4 : 2)>(
          [&](auto weights, auto& header, float* sums) __attribute__((always_inline)) {
            add_terms<R, kOneRow>(sums, x.terms, weights, header);
          });
    });
  }

  // Decodes the weights once for all tiles.
  static VK_OUTLINE void many(const Terms& x, const Turn& turn) {
    turn.template for_columns<2>(
        [&](auto weights, auto& header, float* sums) __attribute__((always_inline)) {
          u32v decoded[kPasses][2];
          for_tile<kPasses, 2>([&](int pass, int c) { decoded[pass][c] = weights(pass, c); });
          const Term *terms = x.terms, *const end = terms + x.count;
          const auto add = [&](auto r) __attribute__((always_inline)) {
            in_memory(decoded);
            add_terms<decltype(r)::value, false>(
                sums, terms, [&](int pass, int c) { return decoded[pass][c]; }, header);
          };
          for (; end - terms >= kTileRows; terms += kTileRows) add(Constant<kTileRows>{});
          if (terms < end) with_constant<kTileRows - 1>(end - terms, add);
        });
  }

  // In fp32.
  static VK_OUTLINE void add_unsplit(const Terms& x, const Turn& turn) {
    for (const Unsplit* row = x.unsplit; row < x.unsplit + x.unsplit_count; ++row) {
      float values[kChunk];
      row->widen(values, row->x, row->width);
      for (int s = 0; s < turn.streams.count; ++s) {
        const char* const panel = turn.streams.panels[s];
        f32v dots[1][kPanelVectors] = {};
        for (int step = 0; step < kTurnSteps; ++step)
          Mxfp4Step::step(dots, values + step * Mxfp4Step::kStepDepth,
                          panel + turn.codes + step * kStepBytes, 0);
        for (int c = 0; c < kPanelVectors; ++c) {
          float* const sums = sum_at(turn.streams.sums[s] + row->sums, 0, c);
          store(sums,
                fma(dots[0][c], load_scales(panel + turn.header, kE8M0, c * kLanes), load(sums)));
        }
      }
    }
  }

  // With kOneRow, the running sums stay in registers from term to term.
  template <int R, bool kOneRow, int C, class Weights>
  static VK_INLINE void add_terms(float* sums, const Term* x, Weights weights, Header<C>& header) {
    in_memory(header);
    i16w tile[R][C];
    for_tile<R, C>([&](int r, int c) { tile[r][c] = Format::start(x[r]); });
    VK_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      u32v codes[C];
      VK_UNROLL
      for (int c = 0; c < C; ++c) codes[c] = in_register(weights(pass, c));
      for_tile<R, C>([&](int r, int c) {
        const u32v digits = broadcast<u32v>(x[r].digits[pass % 2][pass / 2]);
        tile[r][c] = Int4Step::add(digits, codes[c], tile[r][c]);
      });
    }
    f32v dots[R][C], scales[C], running[C];
    for_tile<R, C>([&](int r, int c) { dots[r][c] = Int4Step::total(tile[r][c]); });
    VK_UNROLL
    for (int c = 0; c < C; ++c) scales[c] = header.scales[c];
    const int64_t first = x->sums;  // with one term each, rows are consecutive
    VK_UNROLL
    for (int r = 0; r < R; ++r) {
      const int64_t at = Format::kMost == 1 ? first + r * kPanelWidth : x[r].sums;
      float* const row = kOneRow ? sums : sums + at;
      VK_UNROLL
      for (int c = 0; c < C; ++c) {
        if (!kOneRow || r == 0) running[c] = load(row + c * kLanes);
        running[c] = Format::add(running[c], dots[r][c], x[r], scales[c], header.zeros[c]);
      }
      if (kOneRow && r < R - 1) continue;
      VK_UNROLL
      for (int c = 0; c < C; ++c) store(row + c * kLanes, running[c]);
    }
  }
};

}  // namespace vk::VK_TIER
