// A linear layer in int8: normalise and quantise, multiply, then check, rescale, activate and add the residual.
//
// The check is that of Huang and Abraham (1984): a row's products must sum to that row times the weights' sums, mod 2^32.
#include <atomic>

#include "parallel.h"
#include "quantize.h"

namespace rck::RCK_ISA {
namespace {

constexpr Index kMaxBlockRows = 96;  // whose quantised values stay in the L2 cache

Index count_chunks(const Layer& layer) { return round_up(layer.input_count, kRotationSize) / kChunkSize; }

Word sum_bits(const float* values, Index count) {
  Words sums = {};
  for (Index index = 0; index < count; index += W) sums += (Words)load(values + index);
  return sum_lanes<Word>(sums);
}

// Covers the float vectors, which take no part in the integer product.
Word compute_vector_checksum(const Layer& layer) {
  const Index column_count = round_up(layer.output_count, kOutputAlignment);
  return sum_bits(layer.output_scales, column_count) + sum_bits(layer.bias, column_count) +
         sum_bits(layer.input_scales, count_chunks(layer) * kChunkSize);
}

// GELU(x) = max(x, 0) - |x| Phi(-|x|). The cubic is a minimax fit of Phi(-t)^(1/8); the result is within 2e-4.
RCK_INLINE Floats compute_gelu(Floats x) {
  const Floats magnitude = absolute(x), t = magnitude < 4.5f ? magnitude : splat(4.5f);
  Floats tail = ((0.0053492535f * t - 0.040561813f) * t - 0.086651912f) * t + 0.91621223f;
  tail *= tail, tail *= tail, tail *= tail;
  return maximum(Floats{}, x) - t * tail;
}

struct RowState {
  float scale;
  Word imbalance;  // the expected sum of the row's products, minus those computed so far
};

RowState quantize_input(const Layer& layer, const float* input, float norm_epsilon, float* rotated, RowBlock& block, Index row) {
  const auto [mean, factor] = norm_epsilon < 0 ? Normalization{} : compute_normalization(input, layer.input_count, norm_epsilon);
  const float scale = rotate_row(input, layer.input_count, mean, layer.input_scales, rotated);
  const Word* const weight_sums = layer.weight_sums;
  Words expected = {};
  block.pack_row(rotated, scale, row, [&](Index index, Words values) {
    if (kHasChecksums) expected += values * load(weight_sums + index);
  });
  // An infinite variance gives a factor of 0, which would hide the overflow.
  return {factor > 0 ? scale * factor : NAN, sum_lanes<Word>(expected)};
}

// Writes the outputs of `count` columns of one row, and returns the sum of their products.
template <bool HasGelu>
Word write_outputs(const Word* products, float row_scale, const float* scales, const float* bias, const float* residual,
                   float* output, Index count) {
  Words sums = {};
  const auto write_vector = [&](Index column, Index remaining) {
    const Words product = load(products + column);
    if (kHasChecksums) sums += product;
    Floats value = to_floats(product) * (load(scales + column) * row_scale) + load(bias + column);
    if (HasGelu) value = compute_gelu(value);
    if (residual) value += load(residual + column, remaining);
    store(output + column, value, remaining);
  };
  Index column = 0;
  _Pragma("GCC unroll 2") for (; column + W <= count; column += W) write_vector(column, W);
  if (column < count) write_vector(column, count - column);
  return sum_lanes<Word>(sums);
}

bool apply_to_rows(const Layer& layer, const LinearCall& call, Index first_row, Index row_count) {
  Workspace workspace;
  RowBlock block(workspace, row_count, count_chunks(layer));
  float* const rotated = workspace.take<float>(count_chunks(layer) * kChunkSize);
  RowState states[kMaxBlockRows];
  for (Index row = 0; row < row_count; ++row) {
    states[row] = quantize_input(layer, call.input + (first_row + row) * layer.input_count, call.norm_epsilon, rotated, block, row);
  }
  const auto prefetch_outputs = [&](Index row, Index column, Index count) {
    const Index offset = (first_row + row) * layer.output_count + column;
    prefetch_row(call.output + offset, count);
    if (call.residual) prefetch_row(call.residual + offset, count);
  };
  block.multiply(row_count, layer.weight, layer.output_count, prefetch_outputs, [&](Index row, Index column, Index count, Word* products) {
    const Index offset = (first_row + row) * layer.output_count + column;
    inject_fault(call.fault, first_row + row, products, column, count);
    states[row].imbalance -= (call.has_gelu ? write_outputs<true> : write_outputs<false>)(
        products, states[row].scale, layer.output_scales + column, layer.bias + column,
        call.residual ? call.residual + offset : nullptr, call.output + offset, count);
  });
  Word imbalance = 0;
  for (Index row = 0; row < row_count; ++row) imbalance |= states[row].imbalance;
  return !imbalance;
}

}  // namespace

// `layer.weight` must be filled with 128, and `layer.weight_sums` and `layer.output_scales` with 0.
void quantize_layer(const Layer& layer, const float* weight, const float* weight_scales, int thread_count) {
  const Index chunk_count = count_chunks(layer), size = chunk_count * kChunkSize;
  parallel_for(thread_count, thread_count, [&](Index part, int) {
    Workspace workspace;
    float* const rotated = workspace.take<float>(size);
    Word* const sums = workspace.take<Word>(size);
    std::memset(sums, 0, size * sizeof(Word));
    for (Index column = layer.output_count * part / thread_count; column < layer.output_count * (part + 1) / thread_count; ++column) {
      const float scale = rotate_row(weight + column * layer.input_count, layer.input_count, 0, weight_scales, rotated);
      layer.output_scales[column] = scale / kRotationSize;
      pack_column(rotated, chunk_count, scale, layer.weight, column,
                  [&](Index index, Words values) { store(sums + index, load(sums + index) + values); });
    }
    for (Index index = 0; index < size; ++index) __atomic_fetch_add(layer.weight_sums + index, sums[index], __ATOMIC_RELAXED);
  });
  *layer.vector_checksum = compute_vector_checksum(layer);
}

bool apply_linear(const Layer& layer, const LinearCall& call) {
  const Index tile_count = ceil_div(call.row_count, kTileRows);
  const Index block_count = min_index(tile_count, round_up(ceil_div(call.row_count, kMaxBlockRows), call.thread_count));
  std::atomic<bool> is_intact = true;
  parallel_for(block_count, call.thread_count, [&](Index block, int) {
    const Index start = tile_count * block / block_count * kTileRows;
    const Index end = min_index(tile_count * (block + 1) / block_count * kTileRows, call.row_count);
    if (!apply_to_rows(layer, call, start, end - start)) is_intact = false;
  });
  return !kHasChecksums || (is_intact && compute_vector_checksum(layer) == *layer.vector_checksum);
}

}  // namespace rck::RCK_ISA
