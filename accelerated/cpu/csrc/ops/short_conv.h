// The short convolution. A thread takes a span of channels through every token in order, so each
// output is the same chain of multiply-adds however the work is divided or chunked.
#pragma once

#include "ops/recurrent.h"

namespace vk::VK_TIER {

// Spans are multiples of this, so that two threads seldom share a cache line.
constexpr int64_t kSpanChannels = 64;
// Up to this many taps, the loop over them is unrolled.
constexpr int kMostUnrolledTaps = 4;

// One token's channels begin..end. It reads the state `before` and writes the state `after`, which
// may be the same. kTaps is 0 if their number is known only at run time.
template <class T, int kTaps>
VK_INLINE void convolve_token(const ShortConvArgs& a, int64_t token, const float* before,
                              float* after, int64_t begin, int64_t end) {
  const T* x = static_cast<const T*>(a.x) + token * a.x_stride;
  // An absent gate is null, and its stride is 0.
  const T* in_gate = static_cast<const T*>(a.in_gate) + token * a.in_gate_stride;
  const T* out_gate = static_cast<const T*>(a.out_gate) + token * a.out_gate_stride;
  T* out = static_cast<T*>(a.out) + token * a.out_stride;
  const float *weight = a.weight, *bias = a.bias;
  const int64_t taps = kTaps ? kTaps : a.taps, row = a.channels;
  const bool activated = a.silu;

  const auto convolve = [&](int64_t i, int64_t left) __attribute__((always_inline)) {
    const f32v u = in_gate ? load(in_gate + i, left) * load(x + i, left) : load(x + i, left);
    f32v sum =
        fma(load(weight + i, left), load(before + i, left), bias ? load(bias + i, left) : f32v{});
    for (int64_t j = 1; j < taps; ++j) {
      const f32v seen = j < taps - 1 ? load(before + j * row + i, left) : u;
      sum = fma(load(weight + j * row + i, left), seen, sum);
      store(after + (j - 1) * row + i, seen, left);
    }
    if (activated) sum = silu(sum);
    store(out + i, out_gate ? load(out_gate + i, left) * sum : sum, left);
  };
  int64_t i = begin;
  for (; i + kLanes <= end; i += kLanes) convolve(i, kLanes);
  if (i < end) convolve(i, end - i);
}

// A sequence's state moves from slot to slot, and is in `spare` after a token that saves nothing.
// So no state is ever copied.
template <class T, int kTaps>
void convolve_span(const ShortConvArgs& a, float* spare, int64_t begin, int64_t end) {
  const auto state = [&](int64_t slot) {
    return slot < 0 ? spare : a.states + slot * a.state_stride;
  };
  for (int64_t s = 0, token = 0; s < a.seqs; ++s) {
    float* before = state(a.loads[s * a.load_stride]);
    if (before == spare)
      for (int64_t j = 0; j < a.taps - 1; ++j)
        std::memset(spare + j * a.channels + begin, 0, (end - begin) * sizeof(float));
    for (const int64_t last = token + a.query_lens[s]; token < last; ++token) {
      float* after = state(a.saves[token]);
      convolve_token<T, kTaps>(a, token, before, after, begin, end);
      before = after;
    }
  }
}

template <class T>
int64_t short_conv(const ShortConvArgs& a, int threads) {
  if (!slots_are_valid(a)) return kBadIndex;
  Scratch scratch;
  float* spare = scratch.take<float>((a.taps - 1) * a.channels);
  if (!scratch.ok()) return kNoMemory;

  auto convolve = &convolve_span<T, 0>;
  if (a.taps <= kMostUnrolledTaps)
    with_constant<kMostUnrolledTaps - 1>(
        a.taps - 1, [&](auto history) { convolve = &convolve_span<T, history.value + 1>; });
  const int64_t tasks = kTasksPerThread * threads;
  const int64_t span = round_up(max(ceil_div(a.channels, tasks), 1), kSpanChannels);
  parallel_for(ceil_div(a.channels, span), a.tokens * span, threads, [&](int64_t part, int) {
    convolve(a, spare, part * span, min((part + 1) * span, a.channels));
  });
  return kOk;
}

}  // namespace vk::VK_TIER
