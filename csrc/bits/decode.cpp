#include "decode.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "parity.h"

namespace rck {
namespace {

// GF(256) by logarithms.
struct Field {
  uint8_t exp[1024] = {}, log[256] = {};

  constexpr Field() {
    uint32_t value = 1;
    for (int power = 0; power < 1024; ++power, value = times_generator(value)) {
      exp[power] = value;
      log[value] = power % 255;
    }
  }
  constexpr int times(int a, int b) const { return a && b ? exp[log[a] + log[b]] : 0; }
  constexpr int over(int a, int b) const { return a ? exp[log[a] + 255 - log[b]] : 0; }
  constexpr int shifted(int a, int power) const { return a ? exp[log[a] + power] : 0; }
};
constexpr Field kField;

// `mask` was XORed into the byte of a column that has `depth` rows after it. Unused errors have no mask.
struct Error {
  int depth = 0, mask = 0;
};
using Errors = std::array<Error, 3>;

// One column, with the difference between its parity now and as recorded.
struct Column {
  int index, length, checks;
  std::array<int, kMaxChecks> syndromes;
  std::optional<Errors> errors;

  bool explains(const Errors& guess) const {
    for (int k = checks - 1; k >= 0; --k) {
      int sum = 0;
      for (const Error& error : guess) sum ^= kField.shifted(error.mask, k * error.depth);
      if (sum != syndromes[k]) return false;
    }
    return true;
  }

  // The errors, if there are at most checks / 2 of them (Peterson's method).
  std::optional<Errors> solve() const {
    const auto [s0, s1, s2, s3] = syndromes;
    if (s0 && s1) {
      const Errors one{{{kField.log[kField.over(s1, s0)], s0}}};
      if (one[0].depth < length && explains(one)) return one;
    }
    const int determinant = kField.times(s1, s1) ^ kField.times(s0, s2);
    if (checks < 4 || !determinant) return std::nullopt;
    const int sum = kField.over(kField.times(s1, s2) ^ kField.times(s0, s3), determinant);
    const int product = kField.over(kField.times(s2, s2) ^ kField.times(s1, s3), determinant);
    if (!sum || !product) return std::nullopt;
    for (int depth = 0; depth < length; ++depth) {
      const int other = kField.exp[depth] ^ sum;
      if (kField.shifted(other, depth) != product || kField.log[other] >= length) continue;
      const int mask = kField.over(s1 ^ kField.times(s0, other), sum);
      return Errors{{{depth, mask}, {kField.log[other], mask ^ s0}}};
    }
    return std::nullopt;
  }

  // Offer `accept` every two or three single flips that explain the syndromes, until it takes one.
  template <typename Accept>
  bool search(Accept accept) const {
    const int s0 = syndromes[0], low = s0 & -s0, rest = s0 ^ low, middle = rest & -rest;
    const int flips = __builtin_popcount(s0);
    if (flips == 2 || flips == 3) return try_positions(rest ^ middle, middle, low, accept);
    for (int bit = 1; flips < 2 && bit < 256; bit *= 2)  // Two flips of one bit position cancel in s0.
      if (try_positions(s0, bit, bit, accept)) return true;
    return false;
  }

  // Try two of the masks at every depth; the second syndrome then gives the depth of the third.
  template <typename Accept>
  bool try_positions(int a, int b, int c, Accept accept) const {
    for (int i = 0; i < (a ? length : 1); ++i)
      for (int j = 0; j < length; ++j) {
        const int left = syndromes[1] ^ kField.shifted(a, i) ^ kField.shifted(b, j);
        const int k = kField.log[kField.over(left, c)];
        const Errors guess{{{i, a}, {j, b}, {k, c}}};
        if (left && k < length && (b != c || j < k) && explains(guess) && accept(guess)) return true;
      }
    return false;
  }

  // Flips come singly, so a solution with wider errors is more likely to be the wrong one.
  int doubt() const {
    if (!errors) return 2;
    return std::any_of(errors->begin(), errors->end(), [](Error error) { return error.mask & (error.mask - 1); });
  }

  void toggle(const std::optional<Errors>& which, uint8_t* data) const {
    for (const Error& error : which.value_or(Errors{}))
      if (error.mask) data[(length - 1 - error.depth) * kRow + index] ^= error.mask;
  }
};

}  // namespace

bool restore(const Block& block, uint8_t* data) {
  const auto sum = RCK_DISPATCH(checksum);
  const int rows = block.rows();
  std::memcpy(data, block.data, block.bytes);
  std::memset(data + block.bytes, 0, rows * kRow - block.bytes);

  // The record gives the checksum twice, directly and through the seal. They differ if it is damaged itself.
  const uint64_t direct = block.sums()[0], sealed = block.sums()[1] - sum(block.record, block.checks * kRow);
  const auto verified = [&] {
    const uint64_t now = sum(data, block.bytes);
    return now == direct || now == sealed;
  };
  if (verified()) return true;

  uint8_t parity[kMaxChecks * kRow];
  RCK_DISPATCH(write_parity)({data, parity, block.bytes, block.checks});
  if (std::equal(parity, parity + block.checks * kRow, block.record)) return direct != sealed;

  std::vector<Column> columns;
  int unsolved = 0;
  for (int index = 0; index < kRow; ++index) {
    Column column{index, rows, block.checks, {}, {}};
    int nonzero = 0;
    for (int k = 0; k < block.checks; ++k)
      nonzero += (column.syndromes[k] = parity[k * kRow + index] ^ block.record[k * kRow + index]) != 0;
    if (nonzero <= (direct != sealed)) continue;  // A wrong byte of parity shows in one syndrome alone.
    column.errors = column.solve();
    if (!column.errors && ++unsolved > 1) return false;
    column.toggle(column.errors, data);
    columns.push_back(column);
  }
  if (verified()) return true;

  // One column may hold more errors than its parity settles. The checksum can still pick among the likely patterns.
  constexpr size_t kMaxSearched = 4;
  std::stable_sort(columns.begin(), columns.end(), [](auto& a, auto& b) { return a.doubt() > b.doubt(); });
  if (!unsolved && columns.size() > kMaxSearched && columns[kMaxSearched].doubt()) return false;
  columns.resize(std::min(columns.size(), unsolved ? 1 : kMaxSearched));
  for (const Column& column : columns) {
    column.toggle(column.errors, data);
    const auto accept = [&](const Errors& guess) {
      column.toggle(guess, data);
      if (verified()) return true;
      column.toggle(guess, data);
      return false;
    };
    if (column.search(accept)) return true;
    column.toggle(column.errors, data);
  }
  return false;
}

}  // namespace rck
