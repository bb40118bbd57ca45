#include <cstring>

#include "launch.h"
#include "repair.h"

namespace rck::gpu {
namespace {

constexpr int kThreads = 256, kSlot = kBlock + 512;  // a block, then its record

__device__ void copy_bytes(const uint8_t* from, uint8_t* to, int bytes) {
  const int vectors = reinterpret_cast<uintptr_t>(from) % sizeof(uint4) ? 0 : bytes / sizeof(uint4);
  for (int index = threadIdx.x; index < vectors; index += kThreads)
    reinterpret_cast<uint4*>(to)[index] = reinterpret_cast<const uint4*>(from)[index];
  for (int index = vectors * sizeof(uint4) + threadIdx.x; index < bytes; index += kThreads) to[index] = from[index];
}

__global__ void download_kernel(const Block* blocks, uint8_t* slots) {
  const Block block = blocks[blockIdx.x];
  uint8_t* const slot = slots + size_t{blockIdx.x} * kSlot;
  copy_bytes(block.data, slot, block.bytes);
  copy_bytes(block.record, slot + kBlock, record_bytes(block.checks));
}

__global__ void store_kernel(const int64_t* pairs, int64_t count) {
  if (const int64_t index = thread_number(); index < count)
    *reinterpret_cast<uint8_t*>(pairs[2 * index]) = uint8_t(pairs[2 * index + 1]);
}

}  // namespace

void download(std::vector<Block>& blocks, int device, uintptr_t stream) {
  uint8_t* const slots = reserve_pinned<uint8_t>(blocks.size() * (kSlot + sizeof(Block)), device);
  Block* const table = reinterpret_cast<Block*>(slots + blocks.size() * kSlot);
  std::memcpy(table, blocks.data(), blocks.size() * sizeof(Block));
  launch(download_kernel, blocks.size() * kThreads, kThreads, device, stream, table, slots);
  synchronize(stream);
  for (size_t index = 0; index < blocks.size(); ++index) {
    blocks[index].data = slots + index * kSlot;
    blocks[index].record = slots + index * kSlot + kBlock;
  }
}

void store_bytes(const int64_t* pairs, int64_t count, int device, uintptr_t stream) {
  int64_t* const pinned = reserve_pinned<int64_t>(2 * count, device);
  std::memcpy(pinned, pairs, 2 * count * sizeof(int64_t));
  launch(store_kernel, count, kThreads, device, stream, pinned, count);
  synchronize(stream);
}

}  // namespace rck::gpu
