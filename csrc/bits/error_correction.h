// The code that guards a block of memory, as the CPU and the GPU both compute it.
//
// A block is up to 248 rows of 64 bytes, the last one padded with zeros. Its record holds
//   `checks` rows of parity: each byte column is a Reed-Solomon word over GF(256); a 64-byte burst hits each once
//   the checksum of the block, which finds damage and verifies a repair
//   a seal, the checksum of the parity plus that of the block, which finds damage to the record itself
#pragma once

#include "common.h"

namespace rck {

constexpr int kRow = 64, kRows = 248, kBlock = kRow * kRows, kMaxChecks = 4;

RCK_SHARED constexpr int record_bytes(int checks) { return checks * kRow + 16; }

struct Block {
  const uint8_t* data;
  uint8_t* record;
  int bytes, checks;

  RCK_SHARED int rows() const { return (bytes + kRow - 1) / kRow; }
  RCK_SHARED uint64_t* sums() const { return reinterpret_cast<uint64_t*>(record + checks * kRow); }

  RCK_SHARED void seal(uint64_t of_data, uint64_t of_parity) const {
    sums()[0] = of_data;
    sums()[1] = of_data + of_parity;
  }
  RCK_SHARED bool matches(uint64_t of_data, uint64_t of_parity) const {
    return sums()[0] == of_data && sums()[1] == of_data + of_parity;
  }
};

// Consecutive blocks at `address`, with their records at `records`, which is a multiple of 16.
struct Segment {
  int64_t address, bytes, records, checks;

  RCK_SHARED int64_t blocks() const { return (bytes + kBlock - 1) / kBlock; }
  RCK_SHARED Block block(int64_t index) const {
    const int64_t left = bytes - index * kBlock;
    return {reinterpret_cast<const uint8_t*>(address + index * kBlock),
            reinterpret_cast<uint8_t*>(records + index * record_bytes(checks)), int(left < kBlock ? left : kBlock),
            int(checks)};
  }
};

// The blocks of `count` segments, numbered end to end.
struct Blocks {
  const int64_t* starts;
  const Segment* segments;
  int64_t count, total;

  RCK_SHARED Block operator[](int64_t index) const {
    const int64_t owner = find_owner(starts, count, index);
    return segments[owner].block(index - starts[owner]);
  }
};

// The checksum is NH, the hash inside UMAC, taken twice with the keys one row apart. Each 8-byte word has its own
// random key, so no pattern of changes cancels by its structure: each sum misses one with a probability near 2^-32.
struct Keys {
  alignas(64) uint64_t words[(kBlock + kRow) / 8];
};

constexpr Keys make_keys() {
  Keys keys{};
  uint64_t state = 0;
  for (uint64_t& word : keys.words) word = mix(state += kGolden);
  return keys;
}

RCK_SHARED uint64_t checksum_term(uint64_t word, uint64_t key) {
  return uint64_t{uint32_t(word ^ key)} * uint32_t((word ^ key) >> 32);
}

RCK_SHARED uint64_t join_sums(uint64_t first, uint64_t second) { return mix(first) + second; }

// Every byte of one or many uint32, times the generator of GF(256) modulo x^8 + x^4 + x^3 + x^2 + 1.
template <typename Words>
RCK_SHARED constexpr Words times_generator(Words words) {
  const Words high = words & 0x80808080u;
  return ((words ^ high) << 1) ^ ((high - (high >> 7)) & 0x1d1d1d1du);
}

// Horner's rule: parity k is the sum of the rows, each times generator^(k * the number of rows after it).
template <typename Words>
RCK_SHARED void absorb_row(Words (&parity)[kMaxChecks], Words row) {
  parity[0] ^= row;
  parity[1] = times_generator(parity[1]) ^ row;
  parity[2] = times_generator(times_generator(parity[2])) ^ row;
  parity[3] = times_generator(times_generator(times_generator(parity[3]))) ^ row;
}

}  // namespace rck
