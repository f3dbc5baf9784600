// Adds a float32 term of a gradient to its float64 sum, in whole units. Every step but the rounding is exact.
#include <cmath>

#include "vectors.h"

struct Call {
  float* term;
  double* total;
  Index size;
  double scale, limit;
};

extern "C" void add_in_units(const Call& call, int) {
  double* __restrict total = call.total;
  const float* __restrict term = call.term;
  const float scale = call.scale, limit = call.limit, whole_from = 8388608.f;  // 2^23
  const Index size = call.size;
  across(0, size, [&](Index at, Index count) {
    const Vec x = load(const_cast<float*>(term) + at, count) * scale, magnitude = larger(x, -x);
    const Vec shift = x < 0 ? Vec{} - whole_from : Vec{} + whole_from;
    const Vec units = magnitude < whole_from ? (x + shift) - shift : magnitude < limit ? x : x * INFINITY;
    for (Index lane = 0; lane < count; ++lane) total[at + lane] += units[lane];
  });
}
