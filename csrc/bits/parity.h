// Writing and checking the records of error_correction.h, on the CPU (parity.cpp, parity.simd.cpp) and the GPU (parity.cu).
#pragma once

#include <vector>

#include "error_correction.h"
#include "isa.h"

namespace rck {

RCK_DECLARE(uint64_t checksum(const uint8_t* data, int bytes); void write_parity(const Block& block);)

void encode_block(const Block& block);
void encode(const Blocks& blocks, int threads);
// The blocks that do not match their records, in any order.
std::vector<int64_t> scan(const Blocks& blocks, int threads);

namespace gpu {
// `blocks` is on the host. `scratch` takes 1 + 5 * blocks.count words of the device, and for a scan blocks.total more.
void encode(const Blocks& blocks, int64_t* scratch, int device, uintptr_t stream);
// Leaves the number of blocks that do not match in scratch[0], and those blocks from scratch[1 + 5 * blocks.count] on.
void scan(const Blocks& blocks, int64_t* scratch, int device, uintptr_t stream);
// Whether every block matches its record. It waits for the stream, and needs no device memory.
bool is_intact(const Blocks& blocks, int device, uintptr_t stream);
}  // namespace gpu

}  // namespace rck
