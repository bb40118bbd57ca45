#include "repair.h"

#include <algorithm>

#include "decode.h"
#include "parity.h"

namespace rck {
namespace {

// The first round is short, since a rewritten tensor fails in its first block.
constexpr size_t kFirstBlocks = 2, kMaxRoundBlocks = 1024;

void append_differences(const uint8_t* actual, const uint8_t* expected, int bytes, int64_t offset,
                        std::vector<Correction>& corrections) {
  for (int row = 0; row < bytes; row += kRow) {
    const int end = std::min(row + kRow, bytes);
    if (std::equal(actual + row, actual + end, expected + row)) continue;
    for (int index = row; index < end; ++index)
      if (actual[index] != expected[index]) corrections.push_back({offset + index, actual[index], expected[index]});
  }
}

Decoded decode_block(const Block& block, int64_t index) {
  alignas(64) uint8_t data[kBlock], record[record_bytes(kMaxChecks)];
  if (!restore(block, data)) return {index, {}, {}};
  encode_block({data, record, block.bytes, block.checks});
  Decoded result;
  const int record_size = record_bytes(block.checks);
  append_differences(block.data, data, block.bytes, index * kBlock, result.data);
  append_differences(block.record, record, record_size, index * record_size, result.records);
  return result;
}

}  // namespace

std::vector<Decoded> decode_all(const std::vector<Suspects>& tensors, [[maybe_unused]] int threads,
                                [[maybe_unused]] int device, [[maybe_unused]] uintptr_t stream) {
  std::vector<Decoded> results(tensors.size());
  std::vector<size_t> done(tensors.size());
  while (true) {
    std::vector<std::pair<size_t, int64_t>> sources;  // the tensor and the block
    std::vector<Block> blocks;
    for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
      const auto& [segment, indices] = tensors[tensor];
      const size_t end = done[tensor] ? indices.size() : std::min(indices.size(), kFirstBlocks);
      for (; !results[tensor].unrecoverable && done[tensor] < end && blocks.size() < kMaxRoundBlocks; ++done[tensor]) {
        sources.emplace_back(tensor, indices[done[tensor]]);
        blocks.push_back(segment.block(indices[done[tensor]]));
      }
    }
    if (blocks.empty()) return results;
#ifdef RCK_CUDA
    if (device >= 0) gpu::download(blocks, device, stream);
#endif
    std::vector<Decoded> decoded(blocks.size());
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) schedule(dynamic, 4) if (blocks.size() > 16)
#endif
    for (size_t index = 0; index < blocks.size(); ++index) decoded[index] = decode_block(blocks[index], sources[index].second);
    for (size_t index = 0; index < blocks.size(); ++index) {
      Decoded &result = results[sources[index].first], &part = decoded[index];
      if (!result.unrecoverable) result.unrecoverable = part.unrecoverable;
      result.data.insert(result.data.end(), part.data.begin(), part.data.end());
      result.records.insert(result.records.end(), part.records.begin(), part.records.end());
    }
  }
}

}  // namespace rck
