// Adds float32 terms of a gradient to their float64 sums, in whole units. Every step but the rounding is exact.
#pragma once
#include <cmath>

#include "vectors.h"

typedef double WideVec __attribute__((vector_size(8 * LANES), aligned(8), may_alias));

inline void add_in_units(double* total, Vec terms, Index count, float scale, float limit) {
  const float whole_from = 8388608.f;  // 2^23
  const Vec x = terms * scale, magnitude = larger(x, -x), shift = x < 0 ? Vec{} - whole_from : Vec{} + whole_from;
  const Vec units = magnitude < whole_from ? (x + shift) - shift : magnitude < limit ? x : x * INFINITY;
  if (count == LANES) *reinterpret_cast<WideVec*>(total) += __builtin_convertvector(units, WideVec);
  else for (Index lane = 0; lane < count; ++lane) total[lane] += units[lane];
}
