// Cross entropy and its gradient, finishing each dense row of logits while it is in cache.
#include <cmath>

#include "vectors.h"

struct Call { float *logits, *gradient; Index* targets; double *seed, *loss; Index rows, columns, ignored; };

static float largest(float* x, Index columns) {
  Vec tops[4] = {Vec{} - INFINITY, Vec{} - INFINITY, Vec{} - INFINITY, Vec{} - INFINITY};
  Index first = 0;
  for (; first + 4 * LANES <= columns; first += 4 * LANES)
    for (Index i = 0; i < 4; ++i) tops[i] = larger(vec(x + first + i * LANES), tops[i]);
  Vec top = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
  across(first, columns, [&](Index at, Index count) { top = larger(load(x + at, count, -INFINITY), top); });
  float lanes[LANES];
  vec(lanes) = top;
  return *std::max_element(lanes, lanes + LANES);
}

// `gradient` may be `logits`. The loss is summed in the order of the rows, whatever the count of threads.
extern "C" void cross_entropy(const Call& call, int threads) {
  const Index columns = call.columns;
  std::vector<double> losses(call.rows);
#pragma omp parallel for num_threads(threads)
  for (Index row = 0; row < call.rows; ++row) {
    float *logits = call.logits + row * columns, *terms = call.gradient + row * columns;
    const Index target = call.targets[row];
    const bool counts = target != call.ignored, inside = target >= 0 && target < columns;
    const float top = largest(logits, columns), picked = inside ? logits[target] : 0;
    const double sum = row_sum(columns, [=](Index at, Index count) {
      const Vec some = exponential(load(logits + at, count, -INFINITY) - top);
      store(terms + at, some, count);
      return some;
    });
    const double weight = counts ? *call.seed : 0;
    const float factor = weight / sum;
    across(0, columns, [=](Index at, Index count) { store(terms + at, load(terms + at, count) * factor, count); });
    if (inside) terms[target] -= float(weight);
    losses[row] = counts ? double(top) - picked + std::log(sum) : 0;
  }
  *call.loss = 0;
  for (double loss : losses) *call.loss += loss;
}
