// From a row of floats to int8 values with one scale, for activations and weights alike.
//
// A Hadamard rotation first spreads each outlier over 128 values. Both operands get it, so their product is unchanged.
// The scale then bounds the values so that 16-bit sums are exact:
//   - the 32 values of a half chunk have a norm of at most 181, so by Cauchy-Schwarz their products sum to under 2^15;
//   - the two values of a half word sum to at most 128 in magnitude, so their products with bytes do not saturate.
#pragma once

#include <cmath>

#include "product.h"
#include "workspace.h"

namespace rck::RCK_ISA {
namespace {

constexpr int kChunkSize = 4 * kChunkWords;
constexpr Index kBlockBytes = 128 << 10, kMaxBlockColumns = 256;  // of the right operand, for one pass over the rows
constexpr float kMaxNorm = 178.1f, kMaxPair = 126.9f;  // before rounding, which adds at most sqrt(32) / 2, and 1
constexpr float kMinScale = 1e-16f;                    // the squares of smaller values underflow

template <int Run = 1, int... I>
RCK_INLINE Floats rotate_lanes(Floats x, std::integer_sequence<int, I...> lanes) {
  if constexpr (Run == W) return x;
  else return rotate_lanes<2 * Run>(x * Floats{(I & Run ? -1.f : 1.f)...} + shuffle<float, (I ^ Run)...>(x, x), lanes);
}

struct Normalization {
  float mean = 0, factor = 1;
};

RCK_INLINE Normalization compute_normalization(const float* row, Index count, float epsilon) {
  const auto sum_terms = [&](auto compute_term) {
    Floats sums[4] = {};
    Index index = 0;
    for (; index + 4 * W <= count; index += 4 * W) {
      RCK_UNROLL for (int i = 0; i < 4; ++i) sums[i] += compute_term(load(row + index + i * W));
    }
    float sum = sum_lanes<float>((sums[0] + sums[1]) + (sums[2] + sums[3]));
    for (; index < count; ++index) sum += compute_term(row[index]);
    return sum;
  };
  const float mean = sum_terms([](auto x) { return x; }) / count;
  return {mean, 1 / std::sqrt(sum_terms([=](auto x) { return (x - mean) * (x - mean); }) / count + epsilon)};
}

// Writes the rotation of (row - mean) * scales, which is sqrt(kRotationSize) times too long, and returns its int8
// scale. That is NaN if a value is not finite or is too large to square.
RCK_INLINE float rotate_row(const float* row, Index count, float mean, const float* scales, float* rotated) {
  constexpr int kVectorCount = kRotationSize / W, kQuarter = kChunkWords / W;
  Floats max_pair = {};
  float max_square = 0, total_square = 0;
  for (Index start = 0; start < count; start += kRotationSize) {
    Floats values[kVectorCount];
    const float* block = row + start;
    if (count - start < kRotationSize) {  // padded with zeros, in the place of its result
      std::memset(rotated + start, 0, kRotationSize * sizeof(float));
      block = static_cast<const float*>(std::memcpy(rotated + start, block, (count - start) * sizeof(float)));
    }
    RCK_UNROLL for (int i = 0; i < kVectorCount; ++i) {
      values[i] = rotate_lanes((load(block + i * W) - mean) * load(scales + start + i * W), EachLane<float>{});
    }
    RCK_UNROLL for (int stage = 0; stage < __builtin_ctz(kVectorCount); ++stage) {
      RCK_UNROLL for (int i = 0; i < kVectorCount; ++i) {
        if (i >> stage & 1) continue;
        const Floats a = values[i], b = values[i + (1 << stage)];
        values[i] = a + b, values[i + (1 << stage)] = a - b;
      }
    }
    RCK_UNROLL for (int half = 0; half < kVectorCount; half += 2 * kQuarter) {
      Floats squares = {};
      RCK_UNROLL for (int i = half; i < half + kQuarter; ++i) {
        const Floats a = values[i], b = values[i + kQuarter];
        squares += a * a + b * b;
        max_pair = maximum(max_pair, maximum(absolute(a + b), maximum(absolute(a), absolute(b))));
        store(rotated + start + i * W, a), store(rotated + start + (i + kQuarter) * W, b);
      }
      const float square = sum_lanes<float>(squares);
      max_square = maximum(max_square, square), total_square += square;
    }
  }
  if (!std::isfinite(total_square)) return NAN;
  return maximum(kMinScale, maximum(std::sqrt(max_square) / kMaxNorm, max_lanes<float>(max_pair) / kMaxPair));
}

// Calls write(chunk, word, packed, values) for each vector of words, which hold their four `values` plus 128, and
// visit(index, values) for each vector of the row.
template <class Write, class Visit>
RCK_INLINE void quantize_row(const float* rotated, Index chunk_count, float scale, Write write, Visit visit) {
  const bool is_finite = !std::isnan(scale);
  const Floats factor = splat(1 / scale);
  for (Index chunk = 0; chunk < chunk_count; ++chunk) {
    RCK_UNROLL for (int word = 0; word < kChunkWords; word += W) {
      Words values[4] = {};
      RCK_UNROLL for (int i = 0; i < 4; ++i) {
        const Index index = chunk * kChunkSize + i * kChunkWords + word;
        if (is_finite) values[i] = round_product(load(rotated + index), factor);
        visit(index, values[i]);
      }
      write(chunk, word, (values[0] + (values[1] << 8)) + ((values[2] << 16) + (values[3] << 24)) + 0x80808080, values);
    }
  }
}

// Writes one column of the right operand of `multiply_int8`.
template <class Visit>
RCK_INLINE void pack_column(const float* rotated, Index chunk_count, float scale, Word* operand, Index column, Visit visit) {
  Word* const words = operand + get_column_offset(column, chunk_count);
  const auto write = [&](Index chunk, int word, Words packed, const Words*) {
    RCK_UNROLL for (int i = 0; i < W; ++i) words[(chunk * kChunkWords + word + i) * kPanelColumns] = packed[i];
  };
  quantize_row(rotated, chunk_count, scale, write, visit);
}

// The left operand of `multiply_int8`.
class RowBlock {
 public:
  RowBlock(Workspace& workspace, Index row_count, Index chunk_count)
      : chunk_count_(chunk_count),
        words_(workspace.take<Word>(round_up(row_count, kTileRows) * chunk_count * kChunkWords)),
        corrections_(workspace.take<Word>(round_up(row_count, kTileRows) * chunk_count)) {}

  template <class Visit>
  RCK_INLINE void pack_row(const float* rotated, float scale, Index row, Visit visit) {
    Word* const words = words_ + get_row_offset(row, chunk_count_);
    Word* const corrections = corrections_ + row / kTileRows * kTileRows * chunk_count_ + row % kTileRows;
    Words sums = {};
    const auto write = [&](Index chunk, int word, Words packed, const Words* values) {
      store(words + chunk * kChunkStride + word, packed ^ 0x80808080);
      sums += values[0] + values[1] + ((values[2] + values[3]) << (kHasShortSums ? 16 : 0));
      if (kHasShortSums && word + W == kChunkWords) {
        const Word both = sum_lanes<Word>(sums), low = std::int16_t(both), high = (both - low) >> 16;
        corrections[chunk * kTileRows] = (-128 * low & 0xffff) | -128 * high << 16;
        sums = Words{};
      }
    };
    quantize_row(rotated, chunk_count_, scale, write, visit);
    if (!kHasShortSums) corrections[0] = -128 * sum_lanes<Word>(sums);
  }

  // Calls visit(row, column, count, products) with the products of each row and each block of columns, which stays in
  // the L2 cache while all rows pass. prepare(row, column, count) precedes their computation.
  template <class Prepare, class Visit>
  RCK_INLINE void multiply(Index row_count, const Word* right, Index column_count, Prepare prepare, Visit visit) const {
    alignas(64) Word products[kTileRows * kMaxBlockColumns];
    const Index step = min_index(kMaxBlockColumns, round_up(ceil_div(kBlockBytes, chunk_count_ * kChunkSize), kOutputAlignment));
    for (Index column = 0; column < column_count; column += step) {
      const Index count = min_index(step, column_count - column);
      for (Index start = 0; start < row_count; start += kTileRows) {
        const Index end = min_index(start + kTileRows, row_count);
        for (Index row = start; row < end; ++row) prepare(row, column, count);
        multiply_int8<kMaxBlockColumns>(words_ + get_row_offset(start, chunk_count_), corrections_ + start * chunk_count_,
                                        right + get_column_offset(column, chunk_count_), chunk_count_, count, products);
        for (Index row = start; row < end; ++row) visit(row, column, count, products + (row - start) * kMaxBlockColumns);
      }
    }
  }

 private:
  const Index chunk_count_;
  Word *const words_, *const corrections_;  // the products of a tile's unwritten rows are computed, and never read
};

}  // namespace
}  // namespace rck::RCK_ISA
