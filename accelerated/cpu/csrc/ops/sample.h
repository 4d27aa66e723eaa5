// The fused sampler. One thread does all of a row, in a fixed order, so its result is the same in
// any batch. A thread's scratch is three numbers for each block of the vocabulary.
#pragma once

#include "core/threads.h"
#include "ops/sample_cuts.h"
#include "ops/sample_noise.h"

namespace vk::VK_TIER {

// The Gumbel-max draw, by branch and bound over the blocks.
class Draw {
 public:
  // `bounds` is as long as the row's maxima.
  Draw(const LogitRow& row, Masses masses, uint64_t key, float* bounds)
      : row_(row), masses_(masses), noise_(key), bounds_(bounds) {
    // Covers the rounding of the logarithms, which need not be monotonic.
    constexpr float kSlack = 0x1p-10f;
    for (int32_t block = 0; block < row.blocks(); block += kLanes) {
      const f32v most_noise = kSlack - log_positive(noise_.shortest_wait(lane_indices() + block));
      store(bounds + block, masses.log(load(row.maxima() + block)) + most_noise);
    }
  }

  // The token with the best score of those that `cut` keeps, which include the row's peak.
  Place among(Place cut) const {
    int32_t likeliest = 0;
    float highest = -kInfinity;
    for (int32_t block = 0; block < row_.blocks(); ++block)
      if (bounds_[block] > highest && row_.reaches(block, cut))
        highest = bounds_[likeliest = block];
    Best best;
    try_block(likeliest, cut, best);
    for (int32_t block = 0; block < row_.blocks(); ++block)
      if (bounds_[block] >= best.score && block != likeliest && row_.reaches(block, cut))
        try_block(block, cut, best);
    return {row_.logit(best.token), best.token};
  }

  // The same, of the fewest tokens that hold `share` of the mass that `cut` keeps. Those are never
  // listed: a winner with too much mass ahead of it is rejected, along with every token behind it.
  Place among_share(Place cut, double share) const {
    Place winner = among(cut);
    const Place lead = winner.just_ahead();
    auto leads = [&](int32_t block) { return row_.reaches(block, {winner.logit, winner.id}); };
    // On peaked logits, the few blocks that hold the winner's betters usually settle it.
    Tally sums = tally(row_, masses_, cut, lead, leads);
    if (sums.leading < share * sums.kept) return winner;
    sums.kept += tally(row_, masses_, cut, lead, [&](int32_t b) { return !leads(b); }).kept;
    while (sums.leading >= share * sums.kept) {
      winner = among(winner.just_ahead());
      sums.leading = mass_kept(row_, masses_, winner.just_ahead());
    }
    return winner;
  }

 private:
  struct Best {
    float score = -kInfinity;
    int32_t token = 0;
  };

  void try_block(int32_t block, Place cut, Best& best) const {
    const f32v shortest = noise_.shortest_wait(block + i32v{});
    const int32_t first = noise_.first_token(block);
    LogitBlock scores;
    f32v highest = splat(-kInfinity);
    row_.each_vector(block, [&](f32v x, i32v tokens) {
      const f32v wait = tokens == first ? shortest : shortest + noise_.extra_wait(tokens);
      const f32v score = masses_.log(x) - log_positive(wait);
      const f32v kept = cut.select(x, tokens, score, splat(-kInfinity));
      store(scores.x + tokens[0] % kSampleBlock, kept);
      highest = max(kept, highest);
    });
    const float score = highest_lane<kLanes>(highest);
    if (score < best.score) return;
    int32_t token = block * kSampleBlock;
    while (scores.x[token % kSampleBlock] != score) ++token;
    if (score > best.score || token < best.token) best = {score, token};
  }

  const LogitRow& row_;
  const Masses masses_;
  const Noise noise_;
  const float* const bounds_;
};

class Sample {
 public:
  Sample(const SampleArgs& a, int threads)
      : a_(a),
        threads_(threads),
        maxima_(scratch_.take_per_thread<float>(padded_blocks(), threads)),
        bounds_(scratch_.take_per_thread<float>(padded_blocks(), threads)),
        first_edits_(scratch_.take_per_thread<int32_t>(padded_blocks() + 1, threads)) {}

  int64_t run() {
    constexpr int64_t kWorthSharing = 65536;
    if (!scratch_.ok()) return kNoMemory;
    for (int64_t row = 0; row < a_.rows; ++row)
      if (!in_range(a_.plans[row])) return kBadIndex;
    const int threads = a_.rows * a_.vocab_size < kWorthSharing ? 1 : threads_;
    // Rows cost very different amounts, so each is a task.
    TaskQueue(threads, 1, a_.rows, same_cost).for_each([&](int64_t row, int thread) {
      run_row(row, thread);
    });
    return kOk;
  }

 private:
  int64_t padded_blocks() const { return round_up(ceil_div(a_.vocab_size, kSampleBlock), kLanes); }

  bool in_range(const SamplePlan& plan) const {
    if (plan.given >= a_.vocab_size || plan.first_edit < 0 || plan.edit_count < 0 ||
        plan.first_edit + plan.edit_count > a_.edit_count || plan.first_top < 0 ||
        plan.first_top + plan.top > a_.top_count)
      return false;
    const int64_t mask_words = ceil_div(a_.vocab_size, kSampleBlock) * TokenMask::kBlockWords;
    if (plan.first_mask_word >= 0 && plan.first_mask_word > a_.mask_words - mask_words)
      return false;
    const int32_t* ids = a_.edit_ids + plan.first_edit;
    int32_t disorder = 0;
    for (int64_t e = 1; e < plan.edit_count; ++e) disorder |= ids[e - 1] >= ids[e];
    return !plan.edit_count ||
           (!disorder && ids[0] >= 0 && ids[plan.edit_count - 1] < a_.vocab_size);
  }

  static Place first_maximum(const LogitRow& row) {
    int32_t block = 0, at = 0;
    while (row.maxima()[block] != row.peak()) ++block;
    LogitBlock logits;
    row.read_block(block, logits);
    while (at < kSampleBlock - 1 && logits.x[at] != row.peak()) ++at;
    return {row.peak(), static_cast<int32_t>(block * kSampleBlock + at)};
  }

  void run_row(int64_t index, int thread) const {
    const SamplePlan& plan = a_.plans[index];
    const Edits edits = {a_.edit_ids + plan.first_edit, a_.edit_terms + 3 * plan.first_edit,
                         plan.edit_count, plan.only_edited != 0};
    const TokenMask mask = {plan.first_mask_word < 0 ? nullptr : a_.masks + plan.first_mask_word};
    const LogitRow row(a_, index, mask, edits, maxima_[thread], first_edits_[thread]);
    if (plan.given >= 0) return report_raw(index, row, a_.tokens[index] = plan.given);
    if (row.peak() == -kInfinity) {
      a_.tokens[index] = -1;
      return;
    }

    const Masses masses = {row.peak(), static_cast<float>(plan.scale)};
    Place cut = kEveryValidToken;
    if (const float lowest = row.peak() + static_cast<float>(plan.min_p_offset); lowest > cut.logit)
      cut.logit = lowest;
    if (plan.top_k > 0) cut = cut_by_count(row, cut, plan.top_k);
    Place winner;
    if (plan.greedy) {
      winner = first_maximum(row);
    } else {
      const Draw draw(row, masses, plan.key, bounds_[thread]);
      winner = plan.top_p < 1 ? draw.among_share(cut, plan.top_p) : draw.among(cut);
    }
    a_.tokens[index] = winner.id;

    if (plan.top < 0) return;
    if (plan.processed) {
      if (plan.top_p < 1) cut = cut_by_mass(row, masses, cut, plan.top_p);
      // That search sums in another order than the draw did, so at a near-tie it may stop short.
      report(index, row, masses, cut.keeps(winner.logit, winner.id) ? cut : winner, winner);
    } else if (edits.count || mask.words) {
      report_raw(index, LogitRow(a_, index, {}, {}, maxima_[thread], nullptr), winner.id);
    } else {
      report_raw(index, row, winner.id);
    }
  }

  void report_raw(int64_t index, const LogitRow& row, int32_t token) const {
    report(index, row, {row.peak(), 1}, kEveryValidToken, {row.logit(token), token});
  }

  void report(int64_t index, const LogitRow& row, Masses masses, Place cut, Place token) const {
    const SamplePlan& plan = a_.plans[index];
    int64_t found = 0;
    if (plan.top > 0 && row.peak() > -kInfinity) {
      const Place top = plan.top < a_.vocab_size ? cut_by_count(row, cut, plan.top) : cut;
      row.each_kept(top, [&](Place place) {
        if (found == plan.top) return;
        a_.top_ids[plan.first_top + found] = place.id;
        a_.top_logits[plan.first_top + found++] = place.logit;
      });
    }
    a_.reports[index] = {token.logit, static_cast<double>(count_kept(row, token)), row.peak(),
                         mass_kept(row, masses, cut), static_cast<double>(found)};
  }

  const SampleArgs& a_;
  const int threads_;
  Scratch scratch_;
  const PerThread<float> maxima_, bounds_;
  const PerThread<int32_t> first_edits_;
};

}  // namespace vk::VK_TIER
