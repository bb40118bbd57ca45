// A block's checksum and parity, at the instruction set's native width.
#include <cstring>

#include "parity.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace rck::RCK_ISA {
namespace {

#if defined(__AVX512F__)
constexpr int kWidth = 64;
#elif defined(__AVX2__)
constexpr int kWidth = 32;
#else
constexpr int kWidth = 16;
#endif
constexpr int kParts = kRow / kWidth;
constexpr int kPrefetch = 2048;  // Processors' own prefetchers stop at each page's end.
constexpr Keys kKeys = make_keys();

using Longs = uint64_t __attribute__((vector_size(kWidth)));
using Words = uint32_t __attribute__((vector_size(kWidth)));

template <typename Vector>
RCK_SHARED Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

// checksum_term in every lane. Compilers do not find the widening multiply by themselves.
RCK_SHARED Longs terms(Longs words, Longs keys) {
  [[maybe_unused]] const Longs low = words ^ keys, high = low >> 32;
#if defined(__AVX512F__)
  return Longs(_mm512_maskz_mul_epu32(0xff, __m512i(low), __m512i(high)));  // GCC 12 warns if unmasked.
#elif defined(__AVX2__)
  return Longs(_mm256_mul_epu32(__m256i(low), __m256i(high)));
#elif defined(__x86_64__)
  return Longs(_mm_mul_epu32(__m128i(low), __m128i(high)));
#else
  return Longs{checksum_term(words[0], keys[0]), checksum_term(words[1], keys[1])};
#endif
}

template <typename Visit>
RCK_SHARED void each_row(const uint8_t* data, int bytes, Visit visit) {
  const int64_t whole = bytes / kRow * kRow;
  for (int64_t offset = 0; offset < whole; offset += kRow) {
    __builtin_prefetch(data + offset + kPrefetch);
    visit(data + offset, offset);
  }
  if (whole < bytes) {
    uint8_t padded[kRow] = {};
    std::memcpy(padded, data + whole, bytes - whole);
    visit(padded, whole);
  }
}

}  // namespace

uint64_t checksum(const uint8_t* data, int bytes) {
  Longs first{}, second{};
  each_row(data, bytes, [&](const uint8_t* row, int64_t offset) __attribute__((always_inline)) {
    const auto* keys = reinterpret_cast<const uint8_t*>(kKeys.words) + offset;
    for (int position = 0; position < kRow; position += kWidth) {
      const auto words = load<Longs>(row + position);
      first += terms(words, load<Longs>(keys + position));
      second += terms(words, load<Longs>(keys + position + kRow));
    }
  });
  uint64_t sums[2] = {};
  for (int lane = 0; lane < kWidth / 8; ++lane) sums[0] += first[lane], sums[1] += second[lane];
  return join_sums(sums[0], sums[1]);
}

void write_parity(const Block& block) {
  Words parity[kParts][kMaxChecks] = {};
  each_row(block.data, block.bytes, [&](const uint8_t* row, int64_t) __attribute__((always_inline)) {
    for (int part = 0; part < kParts; ++part) absorb_row(parity[part], load<Words>(row + part * kWidth));
  });
  for (int check = 0; check < block.checks; ++check)
    for (int part = 0; part < kParts; ++part)
      std::memcpy(block.record + check * kRow + part * kWidth, &parity[part][check], kWidth);
}

}  // namespace rck::RCK_ISA
