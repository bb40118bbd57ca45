#include "parity.h"

namespace rck {
namespace {

template <typename Visit>
void each_block(const Blocks& blocks, [[maybe_unused]] int threads, Visit visit) {
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) schedule(dynamic, 32) if (blocks.total > 32)
#endif
  for (int64_t index = 0; index < blocks.total; ++index) visit(blocks[index], index);
}

}  // namespace

void encode_block(const Block& block) {
  const auto sum = RCK_DISPATCH(checksum);
  RCK_DISPATCH(write_parity)(block);
  block.seal(sum(block.data, block.bytes), sum(block.record, block.checks * kRow));
}

void encode(const Blocks& blocks, int threads) {
  each_block(blocks, threads, [](const Block& block, int64_t) { encode_block(block); });
}

std::vector<int64_t> scan(const Blocks& blocks, int threads) {
  const auto sum = RCK_DISPATCH(checksum);
  std::vector<uint8_t> differs(blocks.total);
  each_block(blocks, threads, [&](const Block& block, int64_t index) {
    for (int position = 0; position <= block.checks; ++position) __builtin_prefetch(block.record + position * kRow);
    const uint64_t of_data = sum(block.data, block.bytes);
    if (!block.matches(of_data, sum(block.record, block.checks * kRow))) differs[index] = true;
  });
  std::vector<int64_t> suspects;
  for (int64_t index = 0; index < blocks.total; ++index)
    if (differs[index]) suspects.push_back(index);
  return suspects;
}

}  // namespace rck
