// RMS norm of dense rows, and its gradients.
#include <cmath>

#include "vectors.h"

constexpr Index GROUP = 64;  // rows that share a partial sum of the weight's gradient

struct Forward { float *input, *weight, *output, *inverse; Index rows, columns; double eps; };
struct Backward { float *gradient, *input, *weight, *inverse, *of_input, *of_weight; Index rows, columns; };

extern "C" void forward(const Forward& call, int threads) {
  const Index columns = call.columns;
#pragma omp parallel for num_threads(threads)
  for (Index row = 0; row < call.rows; ++row) {
    float *x = call.input + row * columns, *y = call.output + row * columns, *weight = call.weight;
    const double squares = row_sum(columns, [=](Index at, Index count) { Vec some = load(x + at, count); return some * some; });
    const float inverse = call.inverse[row] = 1 / std::sqrt(squares / columns + call.eps);
    across(0, columns, [=](Index at, Index count) { store(y + at, load(x + at, count) * inverse * load(weight + at, count), count); });
  }
}

// The groups are fixed, so the weight's gradient does not depend on the count of threads.
extern "C" void backward(const Backward& call, int threads) {
  const Index columns = call.columns, groups = (call.rows + GROUP - 1) / GROUP;
  std::vector<float> partial(groups * columns);
#pragma omp parallel for num_threads(threads)
  for (Index group = 0; group < groups; ++group)
    for (Index row = group * GROUP; row < std::min(call.rows, (group + 1) * GROUP); ++row) {
      float *given = call.gradient + row * columns, *x = call.input + row * columns, *weight = call.weight;
      float *result = call.of_input + row * columns, *total = partial.data() + group * columns;
      const float inverse = call.inverse[row];
      const float mean = row_sum(columns, [=](Index at, Index count) {
        return load(given + at, count) * load(weight + at, count) * (load(x + at, count) * inverse);
      }) / columns;
      across(0, columns, [=](Index at, Index count) {
        const Vec gradient = load(given + at, count), normalised = load(x + at, count) * inverse;
        store(result + at, (gradient * load(weight + at, count) - normalised * mean) * inverse, count);
        store(total + at, load(total + at, count) + gradient * normalised, count);
      });
    }
  across(0, columns, [&](Index at, Index count) {
    Vec total = {};
    for (Index group = 0; group < groups; ++group) total += load(partial.data() + group * columns + at, count);
    store(call.of_weight + at, total, count);
  });
}
