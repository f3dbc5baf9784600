// `Real` is the type in which a source file finds its operands: float, or bfloat16 under -DBF16. Sums are floats.
//
// A product reads them by words of 32 bits. A word holds PACK terms of a sum, side by side.
#pragma once
#include "vectors.h"

#ifndef BF16

using Real = float;
constexpr Index PACK = 1, TURNS = 1;

inline float widened(float x) { return x; }
inline Vec rounded(Vec x) { return x; }
inline float word(float* first, Index, bool) { return *first; }
inline Vec words(float* first, Index, bool, Index count) { return load(first, count); }
inline Vec add_turn(Index, Vec sums, Vec right, float* left) { return sums + right * *left; }

#else

struct Real { uint16_t bits; };
constexpr Index PACK = 2;

typedef uint16_t NarrowVec __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint32_t BitsVec __attribute__((vector_size(4 * LANES)));

inline float as_float(uint32_t bits) {
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

inline float widened(Real x) { return as_float(uint32_t{x.bits} << 16); }

// To the nearest bfloat16, with ties to even.
inline Vec rounded(Vec x) {
  const BitsVec bits = (BitsVec)x, nearest = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  return (Vec)(x == x ? nearest : BitsVec{} + 0x7fc00000);
}

inline BitsVec low_halves(Real* from, Index count) {
  NarrowVec some = {};
  if (count == LANES) some = *reinterpret_cast<NarrowVec*>(from);
  else std::memcpy(&some, from, count * sizeof(Real));
#ifdef __AVX512F__  // compilers convert these in two halves
  return (BitsVec)_mm512_cvtepu16_epi32((__m256i)some);
#else
  return __builtin_convertvector(some, BitsVec);
#endif
}

inline Vec load(Real* from, Index count, float filler = 0) {
  Vec x = (Vec)(low_halves(from, count) << 16);
  for (Index lane = count; lane < LANES && filler; ++lane) x[lane] = filler;
  return x;
}

inline void store(Real* to, Vec x, Index count) {
  const NarrowVec some = __builtin_convertvector((BitsVec)rounded(x) >> 16, NarrowVec);
  if (count == LANES) *reinterpret_cast<NarrowVec*>(to) = some;
  else std::memcpy(to, &some, count * sizeof(Real));
}

// Pairs a term with the one that is `next` further on, or with zero unless `has_next`.
inline float word(Real* first, Index next, bool has_next) {
  return as_float(first->bits | (has_next ? uint32_t{first[next].bits} << 16 : 0));
}

inline Vec words(Real* first, Index next, bool has_next, Index count) {
  return (Vec)(low_halves(first, count) | (has_next ? low_halves(first + next, count) << 16 : BitsVec{}));
}

inline BitsVec in_every_lane(Real* pair) {
  uint32_t bits;
  std::memcpy(&bits, pair, sizeof bits);
  return BitsVec{} + bits;
}

// Adds the products of each lane's word in `right` with the word at `left`, in TURNS calls.
#ifdef __AVX512BF16__
constexpr Index TURNS = 1;
inline Vec add_turn(Index, Vec sums, Vec right, Real* left) {
  return _mm512_dpbf16_ps(sums, (__m512bh)right, (__m512bh)in_every_lane(left));
}
#else
constexpr Index TURNS = 2;
inline Vec add_turn(Index turn, Vec sums, Vec right, Real* left) {  // the later term first, as that instruction has it
  auto half = [=](BitsVec pairs) { return (Vec)(turn ? pairs << 16 : pairs & 0xffff0000); };
  return sums + half((BitsVec)right) * half(in_every_lane(left));
}
#endif

#endif
