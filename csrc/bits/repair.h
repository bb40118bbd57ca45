// Decoding the suspect blocks of many tensors in one call, on any device.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "error_correction.h"

namespace rck {

struct Suspects {
  Segment segment;
  std::vector<int64_t> blocks;
};

// A wrong byte: its offset in the segment's data or records, its value, and the correct value.
using Correction = std::array<int64_t, 3>;

struct Decoded {
  std::optional<int64_t> unrecoverable;  // a block that is beyond repair
  std::vector<Correction> data, records;
};

// `device` is -1 if the segments are in host memory. Nothing is written.
std::vector<Decoded> decode_all(const std::vector<Suspects>& tensors, int threads, int device, uintptr_t stream);

namespace gpu {
// Points each block at a copy in host memory, which lasts until this thread next calls into `gpu`.
void download(std::vector<Block>& blocks, int device, uintptr_t stream);
// Writes `count` (address, byte) pairs, given in host memory, and waits for the stream.
void store_bytes(const int64_t* pairs, int64_t count, int device, uintptr_t stream);
}  // namespace gpu

}  // namespace rck
