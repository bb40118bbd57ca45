// See checksum_cost.sh.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>
#include <vector>

#include "int8/kernels.h"

using namespace rck;

std::vector<float> draw_floats(Index count) {
  static std::mt19937 generator;
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

Layer create_layer(Index input_count, Index output_count) {
  static const std::vector<float> ones(1536, 1);
  const Layer layer{new (std::align_val_t{64}) Word[input_count * output_count / 4], new Word[input_count](),
                    new float[output_count](), ones.data(), ones.data(), new Word, input_count, output_count};
  avx2::quantize_layer(layer, draw_floats(input_count * output_count).data(), ones.data(), 1);
  return layer;
}

int main() {
  const Layer layers[] = {create_layer(384, 1152), create_layer(384, 384), create_layer(384, 1536), create_layer(1536, 384)};
  for (const Index token_count : {337, 785}) {
    std::vector<float> input = draw_floats(token_count * 1536), output(input.size());
    const auto time_block = [&](auto apply_linear, auto apply_attention) {
      const auto start = std::chrono::steady_clock::now();
      bool is_intact = apply_attention({input.data(), output.data(), 1, token_count, 6, 64, 1, {}});
      for (int index = 0; index < 4; ++index) {
        const float *const residual = index % 2 ? input.data() : nullptr, epsilon = index % 2 ? -1 : 1e-6;
        is_intact &= apply_linear(layers[index], {input.data(), residual, output.data(), token_count, epsilon, index == 2, 1, {}});
      }
      if (!is_intact) std::abort();
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    };
    std::vector<double> ratios(301);
    for (double& ratio : ratios) {
      ratio = time_block(avx2::apply_linear, avx2::apply_attention) / time_block(baseline::apply_linear, baseline::apply_attention);
    }
    std::sort(ratios.begin(), ratios.end());
    std::printf("%d tokens: the checksums cost %.1f%%\n", int(token_count), 100 * (ratios[150] - 1));
  }
}
