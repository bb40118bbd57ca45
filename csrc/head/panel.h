// A panel is a matrix of lines of kLine elements: how to fill one, and the matrix product into one.
#pragma once

#include "kernels.h"
#include "vector.h"

namespace rck::RCK_ISA {
namespace {

constexpr Index kLine = 64;

// Copies `rows` x `columns` (at most kLine) of a matrix, and pads each line's last vector with zeros. `offset`, if given,
// is subtracted from each row; it must itself be padded with zeros to whole vectors.
template <class T>
void pack(const T* from, Index stride, Index rows, Index columns, T* panel, const T* offset = nullptr) {
  Vec<T> offsets[kLine / kLanes<T>];
  RCK_UNROLL for (Index i = 0; i < kLine; i += kLanes<T>) {
    offsets[i / kLanes<T>] = offset && i < columns ? load(offset + i) : Vec<T>{};
  }
  for (Index row = 0; row < rows; ++row, from += stride, panel += kLine) {
    RCK_UNROLL for (Index i = 0; i < kLine; i += kLanes<T>) {
      if (i < columns) store(panel + i, load(from + i, columns - i) - offsets[i / kLanes<T>]);
    }
  }
}

// Makes a line of each column of `rows` (at most kLine) x `columns`. The last row also fills the spare lanes.
template <class T>
void pack_transposed(const T* from, Index stride, Index rows, Index columns, T* panel, const T* offset = nullptr) {
  constexpr int W = kLanes<T>;
  for (Index row = 0; row < rows; row += W) {
    for (Index column = 0; column < columns; column += W) {
      Vec<T> square[W];
      const T* corner = from + row * stride + column;
      T* to = panel + column * kLine + row;
      const Vec<T> shift = offset ? load(offset + column) : Vec<T>{};
      if (row + W <= rows && column + W <= columns) {
        RCK_UNROLL for (int i = 0; i < W; ++i) square[i] = load(corner + i * stride) - shift;
        transpose<T>(square);
        RCK_UNROLL for (int i = 0; i < W; ++i) store(to + i * kLine, square[i]);
      } else {
        RCK_UNROLL for (int i = 0; i < W; ++i) {
          square[i] = load(corner + min_index(i, rows - row - 1) * stride, columns - column) - shift;
        }
        transpose<T>(square);
        RCK_UNROLL for (int i = 0; i < W; ++i) if (column + i < columns) store(to + i * kLine, square[i]);
      }
    }
  }
}

template <class T>
void unpack_transposed(const T* panel, Index rows, Index columns, T* to, Index stride) {
  constexpr int W = kLanes<T>;
  for (Index row = 0; row < rows; row += W) {
    for (Index column = 0; column < columns; column += W) {
      Vec<T> square[W];
      RCK_UNROLL for (int i = 0; i < W; ++i) square[i] = load(panel + min_index(column + i, columns - 1) * kLine + row);
      transpose<T>(square);
      RCK_UNROLL for (int i = 0; i < W; ++i) {
        if (row + i < rows) store(to + (row + i) * stride + column, square[i], columns - column);
      }
    }
  }
}

// The sum of term(vector, line) down `lines` lines, in four chains to hide the latency of an addition.
template <class T, class Term>
RCK_INLINE Vec<T> sum_down(const T* top, Index lines, Term term) {
  Vec<T> sums[4] = {};
  Index line = 0;
  for (; line + 4 <= lines; line += 4) {
    RCK_UNROLL for (int i = 0; i < 4; ++i) sums[i] += term(load(top + (line + i) * kLine), line + i);
  }
  for (; line < lines; ++line) sums[0] += term(load(top + line * kLine), line);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

template <class T>
struct Strided {
  const T* data;
  Index row, depth;  // strides
};

// The sums of a block fill three quarters of the registers, and its operands the rest.
constexpr int kBlockRows = 6, kBlockVectors = kRegisters / 8;

template <class T, int Rows, int Count>
__attribute__((noinline)) void multiply_block(const T* a, Index row_stride, Index depth_stride, const T* b, T* c,
                                              Index depth, bool add) {
  constexpr int W = kLanes<T>;
  Vec<T> sums[Rows][Count];
  RCK_UNROLL for (int i = 0; i < Rows; ++i) {
    RCK_UNROLL for (int j = 0; j < Count; ++j) sums[i][j] = Vec<T>{};
  }
  if (depth >= 32) {
    RCK_UNROLL for (int i = 0; i < Rows; ++i) {
      RCK_UNROLL for (int j = 0; j < Count; j += 64 / kVectorBytes) __builtin_prefetch(c + i * kLine + j * W, 1);
    }
  }
  do {
    Vec<T> line[Count];
    RCK_UNROLL for (int j = 0; j < Count; ++j) line[j] = load(b + j * W);
    RCK_UNROLL for (int i = 0; i < Rows; ++i) {
      const Vec<T> factor = splat(a[i * row_stride]);
      RCK_UNROLL for (int j = 0; j < Count; ++j) sums[i][j] += factor * line[j];
    }
    a += depth_stride, b += kLine;
  } while (--depth);
  if (add) {
    RCK_UNROLL for (int i = 0; i < Rows; ++i) {
      RCK_UNROLL for (int j = 0; j < Count; ++j) sums[i][j] += load(c + i * kLine + j * W);
    }
  }
  RCK_UNROLL for (int i = 0; i < Rows; ++i) {
    RCK_UNROLL for (int j = 0; j < Count; ++j) store(c + i * kLine + j * W, sums[i][j]);
  }
}

template <class T, int Rows = kBlockRows, int Count = kBlockVectors>
RCK_INLINE void multiply_any_block(Index rows, Index count, Strided<T> a, const T* b, T* c, Index depth, bool add) {
  if constexpr (Count > 1 && Rows == kBlockRows) {
    if (count < Count) return multiply_any_block<T, Rows, Count - 1>(rows, count, a, b, c, depth, add);
  }
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_any_block<T, Rows - 1, Count>(rows, count, a, b, c, depth, add);
  }
  multiply_block<T, Rows, Count>(a.data, a.row, a.depth, b, c, depth, add);
}

// Panel c = (or +=) a @ panel b, for `rows` lines of c, `depth` lines of b, and the vectors that cover `columns`.
template <class T>
void multiply(Strided<T> a, const T* b, T* c, Index rows, Index depth, Index columns, bool add) {
  constexpr int W = kLanes<T>;
  // The lines of b in use stay in the first cache, along with those of a if it is walked across its lines.
  const Index limit = (a.depth == 1 ? 32768 : 16384) / (kLine * sizeof(T));
  const Index step = depth <= limit ? depth : ceil_div(depth, ceil_div(depth, limit));
  for (Index d = 0; d < depth; d += step) {
    for (Index row = 0; row < rows; row += kBlockRows) {
      const Strided<T> block{a.data + row * a.row + d * a.depth, a.row, a.depth};
      for (Index i = 0; i < columns; i += kBlockVectors * W) {
        multiply_any_block<T>(rows - row, ceil_div(columns - i, W), block, b + d * kLine + i, c + row * kLine + i,
                              min_index(step, depth - d), add || d > 0);
      }
    }
  }
}

}  // namespace
}  // namespace rck::RCK_ISA
