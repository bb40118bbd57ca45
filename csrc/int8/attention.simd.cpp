// Softmax attention with both products in int16, each checked by a checksum, and no [tokens, tokens] matrix.
// Eight bits are too few here: a score's error is exponentiated, and most weights are under 1/256 of the largest.
#include <atomic>
#include <cmath>

#include "parallel.h"
#include "product.h"
#include "workspace.h"

namespace rck::RCK_ISA {
namespace {

constexpr int kChunkSize = 2 * kChunkWords;
constexpr float kNorm = 32000;  // of a quantised query and of the longest key, so that differences of scores fit int32
constexpr float kMaxWeight = 32767, kMaxWeightSum = 1 << 19, kMaxValue = 3800;  // so that weighted sums fit int32
constexpr float kMinMagnitude = 1e-15f;
constexpr Index kPrefetchRows = 12;  // a head's rows are too far apart for the hardware's prefetcher

// 2^x for x <= 0, within 1e-4, and at least 2^-40.
RCK_INLINE Floats compute_exp2(Floats x) {
  x = maximum(x, splat(-40.f));
  const Floats shifted = x + kRounder, fraction = x - (shifted - kRounder);
  const Floats power = ((0.05508954f * fraction + 0.24261005f) * fraction + 0.69327665f) * fraction + 0.99992859f;
  return (Floats)((Words)power + ((Words)shifted << 23));
}

// One head of one image, with its keys and values packed as right operands.
class Head {
 public:
  Head(const AttentionCall& call, Index index)
      : call_(call),
        index_(index),
        size_(call.head_size),
        stride_(3 * call.head_count * size_),
        queries_(call.qkv + index / call.head_count * call.token_count * stride_ + index % call.head_count * size_),
        padded_size_(round_up(size_, kChunkSize)),
        padded_tokens_(round_up(call.token_count, kChunkSize)),
        key_count_(round_up(call.token_count, kTileColumns)) {
    pack_keys(queries_ + stride_ / 3);
    pack_values(queries_ + 2 * stride_ / 3);
    for (Index key = 0; key < padded_tokens_; ++key) mask_[key] = key < call.token_count ? 0 : -INFINITY;
  }

  // Writes the outputs of up to kTileRows queries, and returns whether their checksums matched.
  bool attend(Index first_query) {
    const Index row_count = min_index(kTileRows, call_.token_count - first_query);
    const Index first_row = index_ * call_.token_count + first_query;
    float scales[kTileRows];
    Word expected[kTileRows], imbalance = 0;
    for (Index row = 0; row < kTileRows; ++row) {
      scales[row] = pack_query(first_query + min_index(row, row_count - 1), row, expected[row]);
    }
    multiply_int16(query_words_, key_words_, padded_size_ / kChunkSize, key_count_, scores_, padded_tokens_);
    for (Index row = 0; row < kTileRows; ++row) {
      if (row < row_count) inject_fault(call_.fault, first_row + row, scores_ + row * padded_tokens_, 0, call_.token_count);
      Word sum;
      const float total = exponentiate_scores(row, scales[row], sum);
      imbalance |= sum - expected[row];
      const float weight_sum = pack_weights(row, total, expected[row]);
      scales[row] = std::isfinite(scales[row]) ? 1 / weight_sum : NAN;
    }
    multiply_int16(weight_words_, value_words_, padded_tokens_ / kChunkSize, padded_size_, weighted_sums_, padded_size_);
    for (Index row = 0; row < row_count; ++row) {
      Word* const products = weighted_sums_ + row * padded_size_;
      inject_fault(call_.fault, first_row + row, products, call_.token_count, size_);
      const Index token = index_ / call_.head_count * call_.token_count + first_query + row;
      float* const output = call_.output + (token * call_.head_count + index_ % call_.head_count) * size_;
      Words sums = {};
      for (Index d = 0; d < size_; d += W) {
        sums += load(products + d);
        store(output + d, to_floats(load(products + d)) * load(value_scales_ + d) * scales[row], size_ - d);
      }
      imbalance |= sum_lanes<Word>(sums) - expected[row];
    }
    return !kHasChecksums || !imbalance;
  }

 private:
  RCK_INLINE void prefetch_token(const float* first, Index token) const {
    if (token < call_.token_count) prefetch_row(first + token * stride_, size_);
  }

  RCK_INLINE Floats load_padded(const float* row, Index d) const { return load(row + d, max_index(size_ - d, 0)); }

  RCK_INLINE float compute_square(const float* row) const {
    Floats squares = {};
    for (Index d = 0; d < size_; d += W) squares += load_padded(row, d) * load_padded(row, d);
    return sum_lanes<float>(squares);
  }

  // Calls visit(d, low, high) with the rounded values from d on and from d + 16 on, which share their words.
  template <class Visit>
  RCK_INLINE void for_each_pair(const float* row, float scale, Visit visit) const {
    const auto quantize = [&](Index d) { return std::isfinite(scale) ? round_product(load_padded(row, d), splat(1 / scale)) : Words{}; };
    for (Index start = 0; start < padded_size_; start += kChunkSize) {
      RCK_UNROLL for (int word = 0; word < kChunkWords; word += W) visit(start + word, quantize(start + word), quantize(start + word + kChunkWords));
    }
  }

  // The padding repeats the last key, so that it does not change a row's largest score.
  void pack_keys(const float* keys) {
    float max_square = 0, total = 0;
    for (Index key = 0; key < call_.token_count; ++key) {
      prefetch_token(keys, key + kPrefetchRows), prefetch_token(keys + stride_ / 3, key);
      const float square = compute_square(keys + key * stride_);
      max_square = maximum(max_square, square), total += square;
    }
    key_scale_ = std::isfinite(total) ? maximum(kMinMagnitude, std::sqrt(max_square)) / kNorm : NAN;
    std::memset(key_sums_, 0, padded_size_ * sizeof(Word));
    for (Index key = 0; key < key_count_; ++key) {
      Word* const column = key_words_ + get_column_offset(key, padded_size_ / kChunkSize);
      for_each_pair(keys + min_index(key, call_.token_count - 1) * stride_, key_scale_, [&](Index d, Words low, Words high) {
        const Words words = join_halves(low, high);
        Word* const first = column + (d / kChunkSize * kChunkWords + d % kChunkSize) * kPanelColumns;
        RCK_UNROLL for (int i = 0; i < W; ++i) first[i * kPanelColumns] = words[i];
        if (!kHasChecksums) return;
        store(key_sums_ + d, load(key_sums_ + d) + low);
        store(key_sums_ + d + kChunkWords, load(key_sums_ + d + kChunkWords) + high);
      });
    }
  }

  // Each dimension has its own scale, which is NaN if one of its values is not finite.
  void pack_values(const float* values) {
    Word* const max_bits = weighted_sums_;  // as integers, magnitudes keep their order and a NaN is the largest
    float* const factors = exponentials_;
    for (Index d = 0; d < padded_size_; d += W) store(max_bits + d, (Words)splat(kMinMagnitude));
    for (Index key = 0; key < call_.token_count; ++key) {
      for (Index d = 0; d < size_; d += W) store(max_bits + d, maximum(load(max_bits + d), (Words)absolute(load_padded(values + key * stride_, d))));
    }
    for (Index d = 0; d < padded_size_; d += W) {
      const Floats magnitude = (Floats)load(max_bits + d), scale = magnitude < INFINITY ? magnitude / kMaxValue : splat(NAN);
      store(value_scales_ + d, scale), store(factors + d, 1 / scale);
    }
    const auto quantize = [&](Index key, Index d) {
      const Floats factor = load(factors + d);
      return key < call_.token_count ? round_product(load_padded(values + key * stride_, d), factor) & (Words)(factor == factor) : Words{};
    };
    for (Index word = 0; word < padded_tokens_ / 2; ++word) {
      const Index key = word / kChunkWords * kChunkSize + word % kChunkWords;
      Words low_sums = {}, high_sums = {};
      for (Index d = 0; d < padded_size_; d += W) {
        const Words low = quantize(key, d), high = quantize(key + kChunkWords, d);
        store(value_words_ + get_column_offset(d, padded_tokens_ / kChunkSize) + word * kPanelColumns, join_halves(low, high));
        low_sums += low, high_sums += high;
      }
      if (kHasChecksums) value_sums_[key] = sum_lanes<Word>(low_sums), value_sums_[key + kChunkWords] = sum_lanes<Word>(high_sums);
    }
  }

  // Returns the factor from the row's integer scores to base-2 exponents. `expected` is the sum of those scores.
  float pack_query(Index query, Index row, Word& expected) {
    const float* const values = queries_ + query * stride_;
    prefetch_token(queries_, query + kPrefetchRows);
    const float scale = maximum(kMinMagnitude, std::sqrt(compute_square(values))) / kNorm;
    Words sums = {};
    for_each_pair(values, scale, [&](Index d, Words low, Words high) {
      store(query_words_ + row * kChunkWords + d / kChunkSize * kChunkStride + d % kChunkSize, join_halves(low, high));
      if (kHasChecksums) sums += low * load(key_sums_ + d) + high * load(key_sums_ + d + kChunkWords);
    });
    expected = sum_lanes<Word>(sums);
    return scale * key_scale_ * (float(M_LOG2E) / std::sqrt(float(size_)));
  }

  // Fills `exponentials_` and returns their sum. `score_sum` is that of the integer scores.
  float exponentiate_scores(Index row, float scale, Word& score_sum) {
    const Word* const scores = scores_ + row * padded_tokens_;
    const float* const mask = mask_;
    float* const exponentials = exponentials_;
    const Index key_count = key_count_;
    Words sums = {};
    Ints largest = (Ints)load(scores);
    for (Index key = 0; key < key_count; key += 2 * W) {
      const Words first = load(scores + key), second = load(scores + key + W);
      sums += first + second, largest = maximum(largest, maximum((Ints)first, (Ints)second));
    }
    score_sum = sum_lanes<Word>(sums);
    const Word max_score = max_lanes<std::int32_t>(largest);
    Floats totals[2] = {};
    for (Index key = 0; key < key_count; key += 2 * W) {
      RCK_UNROLL for (int i = 0; i < 2; ++i) {
        const Floats value = compute_exp2(to_floats(load(scores + key + i * W) - max_score) * scale + load(mask + key + i * W));
        store(exponentials + key + i * W, value), totals[i] += value;
      }
    }
    for (Index key = key_count; key < padded_tokens_; key += W) store(exponentials + key, Floats{});
    return sum_lanes<float>(totals[0] + totals[1]);
  }

  // Quantises `exponentials_` and returns their sum. `expected` is the sum of the row's weighted sums.
  float pack_weights(Index row, float total, Word& expected) {
    const Floats factor = splat(total * kMaxWeight > kMaxWeightSum ? kMaxWeightSum / total : kMaxWeight);
    const float* const exponentials = exponentials_;
    const Word* const value_sums = value_sums_;
    Word* words = weight_words_ + row * kChunkWords;
    Words sums = {}, checksums = {};
    for (Index start = 0, end = padded_tokens_; start < end; start += kChunkSize, words += kChunkStride) {
      RCK_UNROLL for (int word = 0; word < kChunkWords; word += W) {
        const Index key = start + word;
        const Words low = round_product(load(exponentials + key), factor), high = round_product(load(exponentials + key + kChunkWords), factor);
        store(words + word, low | high << 16);
        sums += low + high;
        if (kHasChecksums) checksums += low * load(value_sums + key) + high * load(value_sums + key + kChunkWords);
      }
    }
    expected = sum_lanes<Word>(checksums);
    return sum_lanes<Word>(sums);
  }

  const AttentionCall& call_;
  const Index index_, size_, stride_;
  const float* const queries_;
  const Index padded_size_, padded_tokens_, key_count_;
  float key_scale_;
  Workspace workspace_;
  Word* const key_words_ = workspace_.take<Word>(padded_tokens_ * padded_size_ / 2);
  Word* const value_words_ = workspace_.take<Word>(padded_tokens_ * padded_size_ / 2);
  Word* const key_sums_ = workspace_.take<Word>(padded_size_);
  Word* const value_sums_ = workspace_.take<Word>(padded_tokens_);
  float* const value_scales_ = workspace_.take<float>(padded_size_);
  float* const mask_ = workspace_.take<float>(padded_tokens_);
  Word* const query_words_ = workspace_.take<Word>(kTileRows * padded_size_ / 2);
  Word* const scores_ = workspace_.take<Word>(kTileRows * padded_tokens_);
  float* const exponentials_ = workspace_.take<float>(max_index(padded_tokens_, padded_size_));
  Word* const weight_words_ = workspace_.take<Word>(kTileRows * padded_tokens_ / 2);
  Word* const weighted_sums_ = workspace_.take<Word>(kTileRows * padded_size_);
};

}  // namespace

bool apply_attention(const AttentionCall& call) {
  // Each thread gets an equal range of query tiles, so a head that two threads share is packed by both.
  const Index tiles_per_head = ceil_div(call.token_count, kTileRows), tile_count = call.batch_size * call.head_count * tiles_per_head;
  std::atomic<bool> is_intact = true;
  parallel_for(call.thread_count, call.thread_count, [&](Index part, int) {
    const Index end = tile_count * (part + 1) / call.thread_count;
    for (Index tile = tile_count * part / call.thread_count; tile < end;) {
      Head head(call, tile / tiles_per_head);
      do {
        if (!head.attend(tile % tiles_per_head * kTileRows)) is_intact = false;
      } while (++tile < end && tile % tiles_per_head);
    }
  });
  return is_intact;
}

}  // namespace rck::RCK_ISA
