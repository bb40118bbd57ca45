// The integer kernels of a transformer. Every array is contiguous.
#pragma once

#include "isa.h"

namespace rck {

using Word = std::uint32_t;  // four int8 or two int16 values; also a sum modulo 2^32

constexpr Index kRotationSize = 128;    // a layer's input count is padded to a multiple of this
constexpr Index kOutputAlignment = 32;  // and its output count to a multiple of this

// A quantised linear layer. rckernels/int8/linear.py describes the arrays.
struct Layer {
  Word* weight;
  Word* weight_sums;
  float* output_scales;
  const float* bias;
  const float* input_scales;
  Word* vector_checksum;
  Index input_count, output_count;
};

// For fault campaigns: `mask` is XORed into the accumulator of one element of a product.
struct AccumulatorFault {
  Index row, column;
  Word mask;
};

struct LinearCall {
  const float* input;     // [row_count, input_count]
  const float* residual;  // [row_count, output_count], or null
  float* output;          // [row_count, output_count]
  Index row_count;
  float norm_epsilon;  // of a layer normalisation of the input; negative for none
  bool has_gelu;
  int thread_count;
  AccumulatorFault fault;
};

struct AttentionCall {
  const float* qkv;  // [batch_size, token_count, 3, head_count, head_size]
  float* output;     // [batch_size, token_count, head_count, head_size]
  Index batch_size, token_count, head_count, head_size;
  int thread_count;
  // Rows are (image, head, query). Columns are the keys' scores, and then the output's dimensions.
  AccumulatorFault fault;
};

// The build to dispatch to: that for AVX-512 also needs VNNI.
Isa get_int8_isa();

// `apply_linear` and `apply_attention` return whether every checksum matched.
RCK_DECLARE(
    void quantize_layer(const Layer& layer, const float* weight, const float* weight_scales, int thread_count);
    bool apply_linear(const Layer& layer, const LinearCall& call);
    bool apply_attention(const AttentionCall& call);)

}  // namespace rck
