// A keyed permutation of [0, total): its first values are a uniform sample of distinct numbers, each found alone.
#pragma once

#include "common.h"

namespace rck {

// A Feistel network over a grid of 2^shift columns that just covers `total`.
class Shuffle {
 public:
  Shuffle(uint64_t total, uint64_t seed) : total_(total) {
    // A narrow network mixes slowly, so a tiny range is cut from a wider one, and a small one takes more rounds.
    const uint64_t covered = total < 256 ? 256 : total;
    shift_ = (64 - __builtin_clzll(covered - 1) + 1) / 2;
    rows_ = ((covered - 1) >> shift_) + 1;
    double_rounds_ = shift_ < 12 ? kMaxRounds / 2 : 3;
    for (int round = 0; round < kMaxRounds; ++round) keys_[round] = mix(mix(seed) + kGolden * (round + 1));
  }

  RCK_SHARED uint64_t operator()(uint64_t value) const {
    do permute<1>(&value);  // Following the cycle back into range keeps it a permutation.
    while (value >= total_);
    return value;
  }

  // One pass of the network over several values at once, in loops that a compiler vectorises.
  template <int kLanes>
  __attribute__((always_inline)) RCK_SHARED void permute(uint64_t* values) const {
    const uint64_t mask = (uint64_t{1} << shift_) - 1;
    uint64_t row[kLanes], column[kLanes];
    for (int i = 0; i < kLanes; ++i) row[i] = values[i] >> shift_, column[i] = values[i] & mask;
    for (int round = 0; round < double_rounds_; ++round)
      for (int i = 0; i < kLanes; ++i) {
        column[i] = (column[i] + mix(row[i] ^ keys_[2 * round])) & mask;
        row[i] += (mix(column[i] ^ keys_[2 * round + 1]) >> 32) * rows_ >> 32;
        row[i] -= row[i] >= rows_ ? rows_ : 0;
      }
    for (int i = 0; i < kLanes; ++i) values[i] = row[i] << shift_ | column[i];
  }

  uint64_t total() const { return total_; }

 private:
  static constexpr int kMaxRounds = 16;
  uint64_t total_, rows_, keys_[kMaxRounds];
  int shift_, double_rounds_;
};

}  // namespace rck
