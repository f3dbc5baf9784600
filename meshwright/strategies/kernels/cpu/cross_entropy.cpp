// Cross entropy and its gradient, finishing each dense row of logits while it is in cache.
#include <cmath>

#include "reals.h"

// The tail has `factors` numbers, with a tanh between each two.
struct Call {
  Real *logits, *gradient;
  Index* targets;
  double *weights, *log_probabilities, *log_sums, *highest;
  Index rows, columns, factors;
  double z, tail[];
};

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

// Writes a row's logits after the tail. If it has a tanh, `slopes` gets its slopes, without the factors.
static void apply_tail(const Call& call, float* from, float* to, float* slopes) {
  const float last = call.tail[call.factors - 1];
  for (Index step = 0; step + 1 < call.factors; ++step, from = to) {
    const float factor = call.tail[step], after = step + 2 == call.factors ? last : 1;
    across(0, call.columns, [=](Index at, Index count) {
      const Vec capped = tanh_of(load(from + at, count) * factor), slope = 1.f - capped * capped;
      store(slopes + at, step ? slope * load(slopes + at, count) : slope, count);
      store(to + at, capped * after, count);
    });
  }
  if (call.factors == 1) across(0, call.columns, [=](Index at, Index count) { store(to + at, load(from + at, count) * last, count); });
}

// A row's floats: where they lie, or else a copy in `spare`.
static float* as_floats(Real* row, Index columns, float* spare) {
  if (PACK == 1) return reinterpret_cast<float*>(row);
  across(0, columns, [=](Index at, Index count) { store(spare + at, load(row + at, count), count); });
  return spare;
}

// `gradient` may be `logits`. Without it there are no weights either, and the rows are only scored.
extern "C" void cross_entropy(const Call& call, int threads) {
  const Index columns = call.columns;
  double scale = 1;
  for (Index step = 0; step < call.factors; ++step) scale *= call.tail[step];
#pragma omp parallel for num_threads(threads)
  for (Index row = 0; row < call.rows; ++row) {
    float *spare = scratch(2 * columns), *terms = spare + columns;
    float* logits = as_floats(call.logits + row * columns, columns, terms);
    float* slopes = call.factors > 1 ? spare : nullptr;
    if (call.factors) apply_tail(call, logits, terms, slopes), logits = terms;
    const Index target = call.targets[row];
    const bool inside = target >= 0 && target < columns;
    const float top = largest(logits, columns), picked = inside ? logits[target] : 0;
    const double sum = row_sum(columns, [=](Index at, Index count) {
      const Vec some = exponential(load(logits + at, count, -INFINITY) - top);
      store(terms + at, some, count);
      return some;
    });
    const double log_sum = top + std::log(sum);
    call.log_probabilities[row] = picked - log_sum;
    call.log_sums[row] = log_sum;
    call.highest[row] = top - log_sum;
    if (!call.gradient) continue;
    const double weight = call.weights[row] * scale;
    const float factor = weight * (1 + 2 * call.z * log_sum) / sum;
    Real* gradient = call.gradient + row * columns;
    across(0, columns, [=](Index at, Index count) {
      const Vec some = load(terms + at, count) * factor;
      store(gradient + at, slopes ? some * load(slopes + at, count) : some, count);
    });
    if (inside) store(gradient + target, Vec{} + (terms[target] * factor - float(weight)) * (slopes ? slopes[target] : 1), 1);
  }
}
