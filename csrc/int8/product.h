// Exact integer matrix products, one register tile at a time.
//
// Both operands are stored in 32-bit words. A chunk is 16 words of one row: 64 int8 values or 32 int16 values, of which
// word i holds the values i, i + 16, ... So packing needs no shuffles, and is the same for every instruction set.
//   left operand:   [row tile][chunk][kTileRows][16 words]
//   right operand:  [panel of 16 columns][word][16 columns]
#pragma once

#include "kernels.h"
#include "vector.h"

namespace rck::RCK_ISA {
namespace {

using Floats = Vec<float>;
using Ints = Vec<std::int32_t>;
using Words = Vec<Word>;

#ifndef RCK_CHECKSUMS  // only bench/studies/checksum_cost.sh turns them off
#define RCK_CHECKSUMS true
#endif
constexpr bool kHasChecksums = RCK_CHECKSUMS;

constexpr int W = kLanes<float>;
constexpr int kChunkWords = 16, kPanelColumns = 16;
constexpr int kUnrolledWords = W >= 8 ? kChunkWords : 1;
constexpr int kTileRows = kRegisters == 32 ? 12 : 6, kTileColumns = 2 * W;

constexpr Index round_up(Index value, Index multiple) { return ceil_div(value, multiple) * multiple; }

template <class V>
RCK_INLINE V maximum(V a, V b) {
  return a > b ? a : b;
}

RCK_INLINE Floats absolute(Floats x) { return (Floats)((Words)x & 0x7fffffff); }
RCK_INLINE Floats to_floats(Words x) { return __builtin_convertvector((Ints)x, Floats); }

template <class T, int Run = W / 2>
RCK_INLINE T max_lanes(Vec<T> x) {
  if constexpr (Run == 0) return x[0];
  else return max_lanes<T, Run / 2>(maximum(x, weave<T, Run, 1>(x, x, EachLane<T>{})));
}

RCK_INLINE void prefetch_row(const float* row, Index count) {
  for (Index index = 0; index < count; index += 16) __builtin_prefetch(row + index, 0, 2);
}

// Adding this leaves a float below 2^22 in magnitude rounded to an integer, in the low bits of the mantissa.
constexpr float kRounder = 3 << 22;

RCK_INLINE Words round_product(Floats x, Floats factor) { return (Words)(x * factor + kRounder) - (Words)splat(kRounder); }
RCK_INLINE Words join_halves(Words low, Words high) { return (low & 0xffff) | high << 16; }

// The two vectors of one tile row.
struct Pair {
  Words low, high;
};

// Each function adds the products of `values` with both `columns` to `sums`. In int8, the columns are unsigned.
// They are assembly, since GCC otherwise reorders the sums and spills the tile.
#if defined(__AVX512F__)  // which the bindings choose only on a processor with VNNI
constexpr bool kHasShortSums = false;
#define RCK_ADD_PRODUCTS(instruction)                    \
  asm(instruction " %4, %2, %0\n" instruction " %4, %3, %1" \
      : "+&v"(sums.low), "+v"(sums.high)                 \
      : "v"(columns.low), "v"(columns.high), "v"(values)); \
  return sums

RCK_INLINE Pair add_int8_products(Pair sums, Pair columns, Words values) { RCK_ADD_PRODUCTS("vpdpbusd"); }
RCK_INLINE Pair add_int16_products(Pair sums, Pair columns, Words values) { RCK_ADD_PRODUCTS("vpdpwssd"); }
#elif defined(__AVX2__)
// In int8, each half of a word is a sum of its own, modulo 2^16: two instructions for 32 products, instead of three.
constexpr bool kHasShortSums = true;
#define RCK_ADD_PRODUCTS(multiply, add)                                                       \
  Words products;                                                                             \
  asm(multiply " %3, %4, %2\n" multiply " %3, %5, %3\n" add " %2, %0, %0\n" add " %3, %1, %1" \
      : "+&x"(sums.low), "+&x"(sums.high), "=&x"(products), "+&x"(values)                     \
      : "x"(columns.low), "x"(columns.high));                                                 \
  return sums

RCK_INLINE Pair add_int8_products(Pair sums, Pair columns, Words values) { RCK_ADD_PRODUCTS("vpmaddubsw", "vpaddw"); }
RCK_INLINE Pair add_int16_products(Pair sums, Pair columns, Words values) { RCK_ADD_PRODUCTS("vpmaddwd", "vpaddd"); }
#else
constexpr bool kHasShortSums = false;

template <int Bits, class Column>
RCK_INLINE Words multiply_words(Vec<Column> columns, Words values) {
  Words sums = {};
  RCK_UNROLL for (int shift = 0; shift < 32; shift += Bits) {
    sums += (Words)((Vec<Column>)((Words)columns << shift) >> (32 - Bits)) * (Words)((Ints)(values << shift) >> (32 - Bits));
  }
  return sums;
}

RCK_INLINE Pair add_int8_products(Pair sums, Pair columns, Words values) {
  return {sums.low + multiply_words<8, Word>(columns.low, values), sums.high + multiply_words<8, Word>(columns.high, values)};
}

RCK_INLINE Pair add_int16_products(Pair sums, Pair columns, Words values) {
  return {sums.low + multiply_words<16, std::int32_t>((Ints)columns.low, values),
          sums.high + multiply_words<16, std::int32_t>((Ints)columns.high, values)};
}
#endif

RCK_INLINE Words broadcast(Word word) { return word + Words{}; }
RCK_INLINE Pair load_pair(const Word* from, Index offset = W) { return {load(from), load(from + offset)}; }
RCK_INLINE void store_pair(Word* to, Pair pair) { store(to, pair.low), store(to + W, pair.high); }

// The left operand's address of a row's first chunk. Its next chunk is kChunkStride words further.
constexpr Index kChunkStride = kTileRows * kChunkWords;
constexpr Index get_row_offset(Index row, Index chunk_count) {
  return row / kTileRows * chunk_count * kChunkStride + row % kTileRows * kChunkWords;
}

// The right operand's address of a column's first word. Its next word is kPanelColumns words further.
constexpr Index get_column_offset(Index column, Index chunk_count) {
  return column / kPanelColumns * chunk_count * kChunkWords * kPanelColumns + column % kPanelColumns;
}

// Multiplies `count` chunks from `first` on, for one tile. Sums begin as start(row) and end in finish(sums, row).
template <Pair (*AddProducts)(Pair, Pair, Words), class Start, class Finish>
RCK_INLINE void multiply_tile(const Word* left, const Word* right, Index chunk_count, Index first, Index count, Start start,
                              Finish finish) {
  Words low[kTileRows], high[kTileRows];
  RCK_UNROLL for (int row = 0; row < kTileRows; ++row) low[row] = high[row] = start(row);
  left += first * kChunkStride, right += first * kChunkWords * kPanelColumns;
  for (Index chunk = 0; chunk < count; ++chunk, left += kChunkStride, right += kChunkWords * kPanelColumns) {
    _Pragma("GCC unroll kUnrolledWords") for (int word = 0; word < kChunkWords; ++word) {
      const Pair columns = load_pair(right + word * kPanelColumns, get_column_offset(W, chunk_count));
      RCK_UNROLL for (int row = 0; row < kTileRows; ++row) {
        const Pair sums = AddProducts({low[row], high[row]}, columns, broadcast(left[row * kChunkWords + word]));
        low[row] = sums.low, high[row] = sums.high;
      }
    }
  }
  RCK_UNROLL for (int row = 0; row < kTileRows; ++row) finish(Pair{low[row], high[row]}, row);
}

// Writes the [kTileRows, column_count] products of int16 operands, in rows that are `stride` words apart.
[[maybe_unused, gnu::noinline]] void multiply_int16(const Word* left, const Word* right, Index chunk_count, Index column_count,
                                                    Word* products, Index stride) {
  for (Index column = 0; column < column_count; column += kTileColumns, products += kTileColumns) {
    multiply_tile<add_int16_products>(
        left, right + get_column_offset(column, chunk_count), chunk_count, 0, chunk_count, [](int) { return Words{}; },
        [&](Pair sums, int row) { store_pair(products + row * stride, sums); });
  }
}

// The same for a signed int8 `left`, and a `right` that is stored plus 128. `corrections` [chunk][kTileRows] cancel that
// offset: with short sums each chunk has its own, in two halves, and otherwise the first is that of the whole row.
template <Index Stride>
[[gnu::noinline]] void multiply_int8(const Word* left, const Word* corrections, const Word* right, Index chunk_count,
                                     Index column_count, Word* products) {
  const Index step = kHasShortSums ? 1 : chunk_count;
  for (Index column = 0; column < column_count; column += kTileColumns, products += kTileColumns) {
    const auto multiply_chunks = [&](Index first, bool accumulates) __attribute__((always_inline)) {
      multiply_tile<add_int8_products>(
          left, right + get_column_offset(column, chunk_count), chunk_count, first, step,
          [&](int row) { return broadcast(corrections[first * kTileRows + row]); },
          [&](Pair sums, int row) {
            Word* const totals = products + row * Stride;
            if (kHasShortSums) sums = add_int16_products(accumulates ? load_pair(totals) : Pair{}, sums, broadcast(0x10001));
            store_pair(totals, sums);
          });
    };
    multiply_chunks(0, false);
    for (Index first = step; first < chunk_count; ++first) multiply_chunks(first, true);
  }
}

// `products` are the columns from `first_column` on of one row.
RCK_INLINE void inject_fault(const AccumulatorFault& fault, Index row, Word* products, Index first_column, Index column_count) {
  const Index column = fault.column - first_column;
  if (fault.mask && fault.row == row && column >= 0 && column < column_count) products[column] ^= fault.mask;
}

}  // namespace
}  // namespace rck::RCK_ISA
