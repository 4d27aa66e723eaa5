// Causal paged attention for any mix of prefill and decode: the division into tasks.
//
// A row (one token's one head) takes a softmax over each segment and merges them in ascending
// order. One thread may do all of a row's segments, or several may store theirs to be merged
// afterwards: the operations are the same.
#pragma once

#include "core/threads.h"
#include "ops/attention_tile.h"

namespace vk::VK_TIER {

class Attention {
 public:
  Attention(const AttentionArgs& args, int threads)
      : a_(args),
        threads_(threads),
        kernels_(args),
        pages_(args),
        sets_(head_sets()),
        group_(a_.heads / sets_),
        depth_(round_up(a_.head_dim, kStrip)),
        padded_(kernels_.padded(a_.value_dim)),
        item_tokens_(max(1, min(kItemRows / group_, a_.tokens * sets_ / enough_tasks()))) {}

  int64_t run() {
    if (!indices_are_valid()) return kBadIndex;
    int64_t count = 0, splits = 0;
    list_items([&](const Item& item) {
      ++count;
      splits += item.split >= 0;
    });
    const int64_t rows = item_tokens_ * group_, size = Partial::size(padded_);
    Scratch scratch;
    Item* items = scratch.take<Item>(count);
    stored_ = scratch.take<float>(splits * a_.heads * size);
    places_ = scratch.take<int32_t>(round_up(a_.value_dim, kLanes));
    queries_ = scratch.take_per_thread<float>((rows + 1) * depth_, threads_);
    partials_ = scratch.take_per_thread<float>((rows + kQueryRows) * size, threads_);
    copies_ = scratch.take_per_thread<uint8_t>(pages_.copy_bytes(), threads_);
    if (!scratch.ok()) return kNoMemory;

    count = 0;
    list_items([&](const Item& item) { items[count++] = item; });
    for (int64_t d = 0; d < round_up(a_.value_dim, kLanes); ++d) places_[d] = kernels_.place(d);
    TaskQueue queue(threads_, count, sets_, [&](int64_t i) {
      return (items[i].tokens + 1) * (items[i].keys.end - items[i].keys.begin);
    });
    queue.for_each([&](int64_t task, int thread) {
      const int64_t next = min(task + 1, count * sets_ - 1);
      attend(thread, items[task / sets_], task % sets_, items[next / sets_], next % sets_);
    });
    if (splits)
      parallel_for(a_.heads * count, padded_, threads_,
                   [&](int64_t i, int) { merge_splits(items[i % count], i / count); });
    return kOk;
  }

 private:
  static constexpr int64_t kItemRows = 96;  // rows that share a segment while it is in cache

  // Consecutive query tokens of one sequence, against the positions `keys`.
  struct Item {
    int64_t seq, token, tokens, position;
    Span keys;
    int64_t split;  // where a lone segment's partials are stored; -1 if this item has them all
  };

  int64_t enough_tasks() const { return threads_ > 1 ? kTasksPerThread * threads_ : 1; }

  // A task takes a set of the heads that share a KV head: all of them, unless that would leave
  // threads with no task.
  int64_t head_sets() const {
    int64_t segments = 0;
    for (int64_t s = 0; s < a_.seqs && segments < threads_; ++s) {
      const int64_t length = a_.window ? min(a_.window, a_.seq_lens[s]) : a_.seq_lens[s];
      segments += max(0, a_.query_lens[s]) * max(1, length / kSegment);
    }
    const int64_t group = a_.heads / a_.kv_heads;
    int64_t parts = 1;
    while (group % parts || (parts < group && parts * a_.kv_heads * segments < threads_)) ++parts;
    return parts * a_.kv_heads;
  }

  int64_t kv_head_of(int64_t set) const { return set / (sets_ / a_.kv_heads); }

  Span visible(int64_t position) const {
    return {a_.window ? max(0, position + 1 - a_.window) : 0, position + 1};
  }

  bool indices_are_valid() const {
    int64_t tokens = 0;
    for (int64_t s = 0; s < a_.seqs; ++s) {
      const int64_t length = a_.seq_lens[s], queries = a_.query_lens[s];
      if (queries < 0 || queries > length || length > a_.table_width * a_.block_size) return false;
      tokens += queries;
      if (!queries) continue;
      const int32_t* table = a_.block_tables + s * a_.table_width;
      const int64_t first = visible(length - queries).begin / a_.block_size;
      for (int64_t b = first; b * a_.block_size < length; ++b)
        if (table[b] < 0 || table[b] >= a_.num_blocks) return false;
    }
    return tokens == a_.tokens;
  }

  template <class Emit>
  void list_items(Emit emit) const {
    const bool too_few_tasks = a_.tokens * sets_ < enough_tasks();
    int64_t token = 0, splits = 0;
    for (int64_t s = 0; s < a_.seqs; token += a_.query_lens[s++]) {
      const int64_t queries = a_.query_lens[s];
      for (int64_t q = 0; q < queries; q += item_tokens_) {
        const int64_t tokens = min(item_tokens_, queries - q);
        const int64_t position = a_.seq_lens[s] - queries + q;
        const Span keys{visible(position).begin, position + tokens};
        if (!too_few_tasks || keys.end - keys.begin <= kSegment) {
          emit(Item{s, token + q, tokens, position, keys, -1});
          continue;
        }
        for (int64_t at = keys.begin / kSegment * kSegment; at < keys.end; at += kSegment) {
          const Span part{max(at, keys.begin), min(at + kSegment, keys.end)};
          emit(Item{s, token + q, 1, position, part, splits++});
        }
      }
    }
  }

  Partial partial(float* partials, int64_t row) const {
    return {partials + row * Partial::size(padded_), padded_};
  }

  // Leaves the query in the keys' basis, scale and arithmetic. The row after `query` is used as
  // scratch.
  void load_query(float* query, int64_t token, int64_t head) const {
    const auto load_part = [&](const void* part, int64_t stride, int64_t first, int64_t dim) {
      const auto* from = static_cast<const uint16_t*>(part) + token * stride + head * dim;
      load_vector(query + first, depth_ - first, from, dim, a_.dtype);
    };
    load_part(a_.query, a_.query_stride, 0, a_.value_dim);
    if (a_.rope_query)
      load_part(a_.rope_query, a_.rope_query_stride, a_.value_dim, a_.head_dim - a_.value_dim);
    const float* source = query;
    if (a_.rotation) {
      rotate(query + depth_, query, a_.rotation, a_.head_dim);
      source += depth_;
    }
    kernels_.stage_query(query, source, a_.head_dim, depth_, a_.scale * a_.key_scale);
  }

  void attend(int thread, const Item& item, int64_t set, const Item& next_item,
              int64_t next_set) const {
    const int64_t rows = item.tokens * group_, first_head = set * group_;
    const int64_t kv_head = kv_head_of(set), next_head = kv_head_of(next_set);
    float* queries = queries_[thread];
    float* fresh = partials_[thread];
    float* merged = item.split < 0 ? partial(fresh, kQueryRows).sums
                                   : partial(stored_, item.split * a_.heads + first_head).sums;
    for (int64_t r = 0; r < rows; ++r) {
      load_query(queries + r * depth_, item.token + r / group_, first_head + r % group_);
      partial(merged, r).clear();
    }

    Segment segment;
    for (int64_t s = item.keys.begin / kSegment; s * kSegment < item.keys.end; ++s) {
      pages_.open(segment, item.seq, kv_head, s, item.keys, copies_[thread]);
      if ((s + 1) * kSegment < item.keys.end) {
        pages_.look_ahead(segment, item.seq, kv_head, s + 1, item.keys);
      } else {
        pages_.look_ahead(segment, next_item.seq, next_head, next_item.keys.begin / kSegment,
                          next_item.keys);
      }
      for (int64_t first = 0; first < rows; first += kQueryRows) {
        const int64_t count = min(kQueryRows, rows - first);
        Span spans[kQueryRows];
        for (int64_t r = 0; r < count; ++r)
          spans[r] = clip(visible(item.position + (first + r) / group_), s);
        if (Span{spans[0].begin, spans[count - 1].end}.empty()) continue;
        kernels_.attend(count, queries + first * depth_, depth_, segment, spans, fresh, padded_);
        for (int64_t r = 0; r < count; ++r) partial(merged, first + r).merge(partial(fresh, r));
      }
    }
    if (item.split >= 0) return;
    for (int64_t r = 0; r < rows; ++r)
      finish(partial(merged, r), item.token + r / group_, first_head + r % group_);
  }

  // The first of a token's split items gathers the others, which were stored after it.
  void merge_splits(const Item& item, int64_t head) const {
    const Span keys = visible(item.position);
    if (item.split < 0 || item.keys.begin != keys.begin) return;
    const Partial merged = partial(stored_, item.split * a_.heads + head);
    const int64_t segments = ceil_div(keys.end, kSegment) - keys.begin / kSegment;
    for (int64_t s = 1; s < segments; ++s)
      merged.merge(partial(stored_, (item.split + s) * a_.heads + head));
    finish(merged, item.token, head);
  }

  void finish(const Partial& row, int64_t token, int64_t head) const {
    float kept = 1, total = row.total();
    if (a_.sinks) {
      const float sink = a_.sinks[head], top = sink > row.peak() ? sink : row.peak();
      kept = exp_nonpositive(row.peak() - top);
      total = total * kept + exp_nonpositive(sink - top);
    }
    const float factor = kept / total * static_cast<float>(a_.value_scale * value_shape(a_).gain);
    with_half_type(a_.dtype, [&](auto t) {
      auto* out = static_cast<decltype(t)*>(a_.out) + token * a_.out_stride + head * a_.value_dim;
      for (int64_t d = 0; d < a_.value_dim; d += kLanes) {
        f32v sums = {};
        VK_UNROLL
        for (int i = 0; i < kLanes; ++i) sums[i] = row.sums[places_[d + i]];
        store(out + d, sums * factor, a_.value_dim - d);
      }
      return kOk;
    });
  }

  const AttentionArgs& a_;
  const int threads_;
  const TileKernels kernels_;
  const Pages pages_;
  const int64_t sets_, group_;    // of heads, and the heads in each
  const int64_t depth_, padded_;  // a query's and a value's padded sizes
  const int64_t item_tokens_;
  int32_t* places_ = nullptr;
  float* stored_ = nullptr;
  PerThread<float> queries_{}, partials_{};
  PerThread<uint8_t> copies_{};
};

}  // namespace vk::VK_TIER
