// Adds a float32 term of a gradient to its float64 sum, in whole units. Every step but the rounding is exact.
#include <cmath>

#include "vectors.h"

// The term is dense, and the sum's rows are `total_row` apart.
struct Call {
  float* term;
  double* total;
  Index rows, columns, total_row;
  double scale, limit;
};

typedef double Wide __attribute__((vector_size(8 * LANES), aligned(8), may_alias));

extern "C" void add_in_units(const Call& call, int) {
  const Index rows = call.rows, columns = call.columns, total_row = call.total_row;
  const float scale = call.scale, limit = call.limit, whole_from = 8388608.f;  // 2^23
  const Index ahead = rows > 1 ? (1 + 512 / columns) * total_row : 512;
  for (Index row = 0; row < rows; ++row) {
    float* term = call.term + row * columns;
    double* total = call.total + row * total_row;
    across(0, columns, [&](Index at, Index count) {
      for (Index lane = 0; lane < LANES; lane += LINE / 2) __builtin_prefetch(total + ahead + at + lane, 1);
      const Vec x = load(term + at, count) * scale, magnitude = larger(x, -x);
      const Vec shift = x < 0 ? Vec{} - whole_from : Vec{} + whole_from;
      const Vec units = magnitude < whole_from ? (x + shift) - shift : magnitude < limit ? x : x * INFINITY;
      if (count == LANES) *reinterpret_cast<Wide*>(total + at) += __builtin_convertvector(units, Wide);
      else for (Index lane = 0; lane < count; ++lane) total[at + lane] += units[lane];
    });
  }
}
