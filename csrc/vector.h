// Vectors of the instruction set's native width, on the vector extensions of GCC and Clang.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX512F__
#include <immintrin.h>
#endif

#include "isa.h"

#define RCK_INLINE inline __attribute__((always_inline))
#define RCK_UNROLL _Pragma("GCC unroll 32")

namespace rck::RCK_ISA {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
struct Vectors {
  typedef T Aligned __attribute__((vector_size(kVectorBytes)));
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
};
template <class T>
using Vec = typename Vectors<T>::Aligned;
template <class T>
using Int = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

constexpr Index min_index(Index a, Index b) { return a < b ? a : b; }
constexpr Index max_index(Index a, Index b) { return a < b ? b : a; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

template <class T>
RCK_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T>
RCK_INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename Vectors<T>::Unaligned*>(from);
}

template <class T>
RCK_INLINE void store(T* to, Vec<T> value) {
  *reinterpret_cast<typename Vectors<T>::Unaligned*>(to) = value;
}

// Touches only the `count` elements that remain, if they are fewer than the lanes. The other lanes are zero.
template <class T>
RCK_INLINE Vec<T> load(const T* from, Index count) {
  if (count >= kLanes<T>) return load(from);
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << count) - 1, from);
  else return _mm512_maskz_loadu_pd((1u << count) - 1, from);
#else
  T lanes[kLanes<T>] = {};
  RCK_UNROLL for (int i = 0; i < kLanes<T>; ++i) if (i < count) lanes[i] = from[i];
  return load(lanes);
#endif
}

template <class T>
RCK_INLINE void store(T* to, Vec<T> value, Index count) {
  if (count >= kLanes<T>) return store(to, value);
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
  else _mm512_mask_storeu_pd(to, (1u << count) - 1, value);
#else
  RCK_UNROLL for (int i = 0; i < kLanes<T>; ++i) if (i < count) to[i] = value[i];
#endif
}

// max(x, 0), which keeps a NaN.
template <class V>
RCK_INLINE V relu(V x) {
  return x < V{} ? V{} : x;
}

// The lanes I of the concatenation of a and b.
template <class T, int... I>
RCK_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, Vec<Int<T>>{I...});
#endif
}

// The even (Odd = 0) or odd runs of Run lanes, from a and b in turn.
template <class T, int Run, int Odd, int... I>
RCK_INLINE Vec<T> weave(Vec<T> a, Vec<T> b, std::integer_sequence<int, I...>) {
  return shuffle<T, ((I & Run ? I - Run + kLanes<T> : I) + Odd * Run)...>(a, b);
}
template <class T>
using EachLane = std::make_integer_sequence<int, kLanes<T>>;

template <class T, int Run = kLanes<T> / 2>
RCK_INLINE T sum_lanes(Vec<T> x) {
  if constexpr (Run == 0) return x[0];
  else return sum_lanes<T, Run / 2>(x + weave<T, Run, 1>(x, x, EachLane<T>{}));
}

template <class T, int Run = kLanes<T> / 2>
RCK_INLINE void transpose(Vec<T>* square) {
  RCK_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
    if (i & Run) continue;
    const Vec<T> a = square[i], b = square[i | Run];
    square[i] = weave<T, Run, 0>(a, b, EachLane<T>{});
    square[i | Run] = weave<T, Run, 1>(a, b, EachLane<T>{});
  }
  if constexpr (Run > 1) transpose<T, Run / 2>(square);
}

constexpr double inverse_factorial(int n) { return n < 2 ? 1 : inverse_factorial(n - 1) / n; }

template <class T, int Power, int Degree>
RCK_INLINE Vec<T> exp_series(Vec<T> x) {
  constexpr T coefficient = inverse_factorial(Power);
  if constexpr (Power == Degree) return splat(coefficient);
  else return exp_series<T, Power + 1, Degree>(x) * x + coefficient;
}

// exp(x) for x <= 0. What is far below the rounding error of 1 becomes 0, so that no later product is denormal.
template <class T>
RCK_INLINE Vec<T> exp_of_negative(Vec<T> x) {
  constexpr bool single = sizeof(T) == 4;
  constexpr int mantissa = single ? 23 : 52;
  constexpr T floor = single ? -40 : -200, rounder = T(3) * (std::int64_t{1} << (mantissa - 1));
  constexpr T log2_e = 1.4426950408889634, ln2_high = 0.693145751953125, ln2_low = 1.4286068203094173e-6;
  using Bits = Vec<std::make_unsigned_t<Int<T>>>;
  const auto negligible = x < floor;
  x = negligible ? Vec<T>{} : x;
  const Vec<T> shifted = x * log2_e + rounder, n = shifted - rounder;
  const Vec<T> power = (Vec<T>)(((Bits)shifted << mantissa) + (Bits)splat(T(1)));
  return negligible ? Vec<T>{} : exp_series<T, 0, single ? 6 : 13>(x - n * ln2_high - n * ln2_low) * power;
}

}  // namespace
}  // namespace rck::RCK_ISA
