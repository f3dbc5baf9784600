#include "units.h"

// The term is dense, and the sum's rows are `total_row` apart.
struct Call {
  float* term;
  double* total;
  Index rows, columns, total_row;
  double scale, limit;
};

extern "C" void add_term(const Call& call, int) {
  const Index columns = call.columns, ahead = call.rows > 1 ? (1 + 512 / columns) * call.total_row : 512;
  const float scale = call.scale, limit = call.limit;
  for (Index row = 0; row < call.rows; ++row) {
    float* term = call.term + row * columns;
    double* total = call.total + row * call.total_row;
    across(0, columns, [=](Index at, Index count) {
      for (Index lane = 0; lane < LANES; lane += LINE / 2) __builtin_prefetch(total + ahead + at + lane, 1);
      add_in_units(total + at, load(term + at, count), count, scale, limit);
    });
  }
}
