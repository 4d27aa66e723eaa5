// The product of 4-bit weights on AVX2, for Matmul. It takes a block of one panel at a time, and
// multiplies it by that block's terms (terms.h) with byte instructions. The exact sum of a row's
// leading terms is scaled and added to it, and then that of each extra term.
#pragma once

#include "core/steps.h"
#include "core/terms.h"

namespace vk::VK_TIER {

// It is given more than kFewRows rows at a time. A row's block has Format::kLeast leading terms.
template <class Format, int kFewRows = 0>
class TermProduct {
 public:
  static constexpr int64_t kRowStep = kTileRows / Format::kLeast;
  static constexpr int64_t kBlockRows = 48, kStreamRows = kBlockRows;

  static int64_t staged_bytes(int64_t depth) { return depth / kChunk * sizeof(Terms); }

  // Row 0 must come first. Extra terms come after all the rows' leading ones.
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
        // Field by field: a wider load would wait for the narrow stores that have just made them.
        Term& term = to->terms[i < Format::kLeast ? row.index * Format::kLeast + i : to->count++];
        write(term.digits, read<u32v>(terms[i].digits));
        term.scale = in_register(terms[i].scale);
        term.start = terms[i].start;
        term.sums = sums;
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
        many(*x, rows, {whole, streams, header, codes, lead});
      } else {
        few(*x, rows, {shape, streams, header, codes, lead});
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

  // The same block of each stream's panel.
  struct Turn {
    const PanelShape& shape;
    const Streams& streams;
    int64_t header, codes, lead;

    // Calls body(weights, factors, sums) for C vectors of output features at a time. Those of
    // vector c are decoded by weights(pass, c) and factors(c).
    template <int C, class Body>
    VK_INLINE void for_columns(Body body) const {
      for (int s = 0; s < streams.count; ++s) {
        const char* const panel = streams.panels[s];
        __builtin_prefetch(panel + codes + lead - kCacheLine, 0, 3);  // for the header
#pragma GCC unroll 1
        for (int64_t column = 0; column < kPanelWidth; column += C * kLanes) {
          const char* const ahead = opaque(panel + codes + lead + column * 4 * kTurnSteps);
          const auto weights = [=, w = opaque(panel + codes + column * 4)](int pass, int c) {
            // A line is four vectors of decoded weights. Prefetches in a burst are slower.
            if (const int i = pass * C + c; i % 4 == 0)
              __builtin_prefetch(opaque(ahead) + i / 4 * kCacheLine, 0, 3);
            return Format::weights(Int4Step::decode(w + pass / 2 * kStepBytes, pass % 2, 0, c));
          };
          const auto factors = [&](int c) {
            return Format::factors(panel + header, shape, column + c * kLanes);
          };
          body(weights, factors, streams.sums[s] + column);
        }
      }
    }
  };

  // For terms that fit in one tile.
  static VK_INLINE void few(const Terms& x, int64_t rows, const Turn& turn) {
    with_constant<kRowStep>(rows, [&](auto r) __attribute__((always_inline)) {
      constexpr int R = decltype(r)::value, kLeading = R * Format::kLeast;
      constexpr int kMostExtra = min(R * Format::kMost, kTileRows) - kLeading;
      with_constant<kMostExtra + 1>(
          x.count - kLeading + 1, [&](auto e) __attribute__((always_inline)) {
            constexpr int E = decltype(e)::value - 1, C = kLeading + E <= 2 ? 4 : 2;
            turn.template for_columns<C>(
                [&](auto weights, auto factors, float* sums) __attribute__((always_inline)) {
                  add_terms<R, E, C, R == 1>(sums, x.terms, weights, factors);
                });
          });
    });
  }

  // Decodes the weights once for all tiles.
  static VK_OUTLINE void many(const Terms& x, int64_t rows, const Turn& turn) {
    turn.template for_columns<2>([&](auto weights, auto factors,
                                     float* sums) __attribute__((always_inline)) {
      u32v decoded[kPasses][2];
      for_tile<kPasses, 2>([&](int pass, int c) { decoded[pass][c] = weights(pass, c); });
      typename Format::Factors both[2] = {factors(0), factors(1)};
      const Term* terms = x.terms;
      const auto add = [&](auto r, auto e) __attribute__((always_inline)) {
        constexpr int R = decltype(r)::value, E = decltype(e)::value;
        in_memory(decoded);
        in_memory(both);
        add_terms<R, E, 2, false>(
            sums, terms, [&](int pass, int c) { return decoded[pass][c]; },
            [&](int c) { return both[c]; });
        terms += R * Format::kLeast + E;
      };
      in_tiles<kRowStep>(rows,
                         [&](auto r) __attribute__((always_inline)) { add(r, Constant<0>{}); });
      if constexpr (Format::kMost > Format::kLeast)
        in_tiles<kTileRows>(x.count - rows * Format::kLeast,
                            [&](auto e) __attribute__((always_inline)) { add(Constant<0>{}, e); });
    });
  }

  // Calls body(Constant<n>) for sizes of at most kMost that add up to `count`.
  template <int kMost, class Body>
  static VK_INLINE void in_tiles(int64_t count, Body body) {
    for (; count >= kMost; count -= kMost) body(Constant<kMost>{});
    if (count) with_constant<kMost - 1>(count, body);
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

  // The leading terms of R consecutive rows, and then E extra terms. With kOneRow, the running sums
  // stay in registers from one to the next.
  template <int R, int E, int C, bool kOneRow, class Weights, class Factors>
  static VK_INLINE void add_terms(float* sums, const Term* x, Weights weights, Factors factors) {
    constexpr int kLeading = R * Format::kLeast, N = kLeading + E;
    i16w tile[N][C];
    for_tile<N, C>([&](int n, int c) { tile[n][c] = Format::start(x[n]); });
    VK_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      u32v codes[C];
      VK_UNROLL
      for (int c = 0; c < C; ++c) codes[c] = in_register(weights(pass, c));
      for_tile<N, C>([&](int n, int c) {
        const u32v digits = broadcast<u32v>(x[n].digits[pass % 2][pass / 2]);
        tile[n][c] = Int4Step::add(digits, codes[c], tile[n][c]);
      });
    }
    f32v dots[R + E][C], running[C];
    for_tile<R, C>([&](int r, int c) { dots[r][c] = Format::total(tile + r * Format::kLeast, c); });
    for_tile<E, C>([&](int e, int c) { dots[R + e][c] = Int4Step::total(tile[kLeading + e][c]); });
    typename Format::Factors own[C];  // only now, as the loop above needs every register
    VK_UNROLL
    for (int c = 0; c < C; ++c) own[c] = factors(c);
    const int64_t first = x->sums;
    VK_UNROLL
    for (int i = 0; i < R + E; ++i) {
      // Leading terms are summed in the units of their last.
      const Term& last = x[i < R ? (i + 1) * Format::kLeast - 1 : kLeading + i - R];
      float* const row = kOneRow ? sums : sums + (i < R ? first + i * kPanelWidth : last.sums);
      VK_UNROLL
      for (int c = 0; c < C; ++c) {
        if (!kOneRow || i == 0) running[c] = load(row + c * kLanes);
        running[c] = Format::add(running[c], dots[i][c], last, own[c]);
      }
      if (kOneRow && i < R + E - 1) continue;
      VK_UNROLL
      for (int c = 0; c < C; ++c) store(row + c * kLanes, running[c]);
    }
  }
};

}  // namespace vk::VK_TIER
