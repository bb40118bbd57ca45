#include <algorithm>
#include <cstring>

#include "launch.h"
#include "parity.h"

namespace rck::gpu {
namespace {

constexpr int kWarp = 32, kPiece = 16, kStep = kWarp * kPiece, kPiecesInRow = kRow / kPiece;
constexpr int kInFlight = 8, kThreads = 128;
static_assert(kBlock % kStep == 0);

__device__ const Keys kKeys = make_keys();

__device__ __forceinline__ bool is_aligned(const uint8_t* data) {
  return reinterpret_cast<uintptr_t>(data) % kPiece == 0;
}

// Weights are read once, so they should not push the keys out of the cache.
__device__ __forceinline__ ulonglong2 stream_piece(const uint8_t* from) {
  return __ldcs(reinterpret_cast<const ulonglong2*>(from));
}

// 16 bytes at any alignment, with zeros past the end.
__device__ __forceinline__ ulonglong2 load_piece(const uint8_t* data, int bytes, int offset) {
  if (is_aligned(data) && offset + kPiece <= bytes) return stream_piece(data + offset);
  ulonglong2 piece{0, 0};
#pragma unroll
  for (int position = 0; position < kPiece; ++position)
    if (offset + position < bytes) (position < 8 ? piece.x : piece.y) |= uint64_t{data[offset + position]} << 8 * (position % 8);
  return piece;
}

// One lane's part of a warp's checksum.
struct Sums {
  uint64_t first = 0, second = 0;

  __device__ __forceinline__ void add(ulonglong2 piece, int offset) {
    const auto* keys = reinterpret_cast<const ulonglong2*>(kKeys.words) + unsigned(offset) / kPiece;
    const ulonglong2 own = __ldg(keys), next = __ldg(keys + kPiecesInRow);
    first += checksum_term(piece.x, own.x) + checksum_term(piece.y, own.y);
    second += checksum_term(piece.x, next.x) + checksum_term(piece.y, next.y);
  }

  __device__ __forceinline__ uint64_t join() {
    for (int apart = kWarp / 2; apart; apart /= 2) {
      first += __shfl_xor_sync(~0u, first, apart);
      second += __shfl_xor_sync(~0u, second, apart);
    }
    return join_sums(first, second);
  }
};

__device__ __forceinline__ uint64_t warp_checksum(const uint8_t* data, int bytes, int lane) {
  Sums sums;
  if (bytes == kBlock && is_aligned(data)) {
    ulonglong2 pieces[kInFlight];
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) pieces[slot] = stream_piece(data + slot * kStep + lane * kPiece);
#pragma unroll 1  // Unrolled, the compiler moves each load down to its use.
    for (int offset = lane * kPiece; offset < kBlock;) {
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot, offset += kStep) {
        if (offset < kBlock) sums.add(pieces[slot], offset);
        if (offset + kInFlight * kStep < kBlock) pieces[slot] = stream_piece(data + offset + kInFlight * kStep);
      }
    }
  } else {
    for (int offset = lane * kPiece; offset / kRow * kRow < bytes; offset += kStep)
      sums.add(load_piece(data, bytes, offset), offset);
  }
  return sums.join();
}

struct Checksums {
  uint64_t of_data, of_parity;
};

__device__ __forceinline__ Checksums compute_checksums(const Block& block, int lane) {
  Sums parity;
  if (lane * kPiece < block.checks * kRow) parity.add(stream_piece(block.record + lane * kPiece), lane * kPiece);
  const uint64_t of_data = warp_checksum(block.data, block.bytes, lane);
  return {of_data, parity.join()};
}

// One warp for each block: it lists the block as a suspect, or if there is no such list seals its record.
__global__ void checksum_kernel(Blocks blocks, unsigned long long* suspect_count, int64_t* suspects) {
  const int64_t index = thread_number() / kWarp;
  const int lane = threadIdx.x % kWarp;
  if (index >= blocks.total) return;
  const Block block = blocks[index];
  const auto [of_data, of_parity] = compute_checksums(block, lane);
  if (lane) return;
  if (!suspects) block.seal(of_data, of_parity);
  else if (!block.matches(of_data, of_parity)) suspects[atomicAdd(suspect_count, 1)] = index;
}

// Segments that travel as a kernel's argument, which saves a copy to the device.
struct InlineTable {
  static constexpr int kCapacity = 32;
  int64_t starts[kCapacity];
  Segment segments[kCapacity];
  int64_t count, first_block, end_block;
};

__global__ void verify_kernel(const __grid_constant__ InlineTable table, int* has_mismatch) {
  const int64_t index = table.first_block + thread_number() / kWarp;
  const int lane = threadIdx.x % kWarp;
  if (index >= table.end_block) return;
  const Block block = Blocks{table.starts, table.segments, table.count, table.end_block}[index];
  const auto [of_data, of_parity] = compute_checksums(block, lane);
  if (!lane && !block.matches(of_data, of_parity)) *has_mismatch = 1;
}

// A thread takes 16 columns of a block.
__global__ void parity_kernel(Blocks blocks) {
  const int64_t index = thread_number() / kPiecesInRow;
  const int column = threadIdx.x % kPiecesInRow * kPiece;
  if (index >= blocks.total) return;
  const Block block = blocks[index];
  uint32_t parity[4][kMaxChecks] = {};
  for (int row = 0; row < block.rows(); ++row) {
    const ulonglong2 piece = load_piece(block.data, block.bytes, row * kRow + column);
    absorb_row(parity[0], uint32_t(piece.x));
    absorb_row(parity[1], uint32_t(piece.x >> 32));
    absorb_row(parity[2], uint32_t(piece.y));
    absorb_row(parity[3], uint32_t(piece.y >> 32));
  }
#pragma unroll
  for (int k = 0; k < kMaxChecks; ++k)
    if (k < block.checks)
      *reinterpret_cast<uint4*>(block.record + k * kRow + column) =
          {parity[0][k], parity[1][k], parity[2][k], parity[3][k]};
}

// A zeroed counter and the table go over in one copy, which has left pageable memory when the call returns.
Blocks upload(const Blocks& blocks, int64_t* scratch, int device, uintptr_t stream) {
  std::vector<int64_t> words(1 + 5 * blocks.count);
  std::memcpy(&words[1], blocks.starts, blocks.count * sizeof(int64_t));
  std::memcpy(&words[1 + blocks.count], blocks.segments, blocks.count * sizeof(Segment));
  check(cudaSetDevice(device));
  check(cudaMemcpyAsync(scratch, words.data(), words.size() * sizeof(int64_t), cudaMemcpyHostToDevice,
                        reinterpret_cast<cudaStream_t>(stream)));
  return {scratch + 1, reinterpret_cast<const Segment*>(scratch + 1 + blocks.count), blocks.count, blocks.total};
}

}  // namespace

void encode(const Blocks& blocks, int64_t* scratch, int device, uintptr_t stream) {
  const Blocks uploaded = upload(blocks, scratch, device, stream);
  launch(parity_kernel, blocks.total * kPiecesInRow, kThreads, device, stream, uploaded);
  launch(checksum_kernel, blocks.total * kWarp, kThreads, device, stream, uploaded, nullptr, nullptr);
}

void scan(const Blocks& blocks, int64_t* scratch, int device, uintptr_t stream) {
  launch(checksum_kernel, blocks.total * kWarp, kThreads, device, stream, upload(blocks, scratch, device, stream),
         reinterpret_cast<unsigned long long*>(scratch), scratch + 1 + 5 * blocks.count);
}

bool is_intact(const Blocks& blocks, int device, uintptr_t stream) {
  int* const has_mismatch = reserve_pinned<int>(1, device);
  *has_mismatch = 0;
  for (int64_t first = 0; first < blocks.count; first += InlineTable::kCapacity) {
    InlineTable table{};
    table.count = std::min<int64_t>(InlineTable::kCapacity, blocks.count - first);
    std::copy_n(blocks.starts + first, table.count, table.starts);
    std::copy_n(blocks.segments + first, table.count, table.segments);
    table.first_block = blocks.starts[first];
    table.end_block = first + table.count < blocks.count ? blocks.starts[first + table.count] : blocks.total;
    launch(verify_kernel, (table.end_block - table.first_block) * kWarp, kThreads, device, stream, table, has_mismatch);
  }
  synchronize(stream);
  return !*has_mismatch;
}

}  // namespace rck::gpu
