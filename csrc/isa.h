// Run-time choice among the builds of a *.simd.cpp file, each of which lives in `namespace RCK_ISA`.
#pragma once

#include <cstdint>

namespace rck {

using Index = std::int64_t;

enum class Isa { baseline, avx2, avx512 };

// The widest set that this processor runs, or the narrower one that a test chose.
Isa active_isa();

}  // namespace rck

// RCK_DECLARE(void f(int);) declares every build of f, and RCK_DISPATCH(f)(1) calls the active one.
#if defined(__x86_64__)
#define RCK_DECLARE(...) \
  namespace baseline { __VA_ARGS__ } namespace avx2 { __VA_ARGS__ } namespace avx512 { __VA_ARGS__ }
#define RCK_DISPATCH_TO(isa, name) \
  ((isa) == ::rck::Isa::avx512 ? avx512::name : (isa) == ::rck::Isa::avx2 ? avx2::name : baseline::name)
#else
#define RCK_DECLARE(...) namespace baseline { __VA_ARGS__ }
#define RCK_DISPATCH_TO(isa, name) baseline::name
#endif
#define RCK_DISPATCH(name) RCK_DISPATCH_TO(::rck::active_isa(), name)
