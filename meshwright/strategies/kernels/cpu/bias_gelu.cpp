// A bias add and the tanh GELU in one pass over dense rows, and their gradients in another.
#include "vectors.h"

constexpr float LINEAR = 1.5957691216f, CUBIC = LINEAR * 0.044715f;  // GELU is x * sigmoid(LINEAR x + CUBIC x^3)
constexpr Index STRETCH = 256;

struct Forward { float *input, *bias, *output, *slope; Index rows, columns; };
struct Backward { float *gradient, *slope, *of_input, *of_bias; Index rows, columns; };

// Two short loops over a stretch of a row, as a processor overlaps the turns of one long loop badly.
extern "C" void forward(const Forward& call, int threads) {
  const Index columns = call.columns;
#pragma omp parallel for num_threads(threads)
  for (Index row = 0; row < call.rows; ++row)
    for (Index first = 0; first < columns; first += STRETCH) {
      float *input = call.input + row * columns, *bias = call.bias;
      float *output = call.output + row * columns, *slope = call.slope + row * columns;
      const Index end = std::min(first + STRETCH, columns);
      across(first, end, [=](Index at, Index count) {
        Vec x = load(input + at, count) + load(bias + at, count), argument = x * (LINEAR + CUBIC * x * x);
        store(output + at, x, count);
        store(slope + at, exponential((Vec)((IntVec)argument | INT32_MIN)), count);  // of minus its magnitude
      });
      across(first, end, [=](Index at, Index count) {
        Vec x = load(output + at, count), small = load(slope + at, count);
        Vec high = 1 / (1 + small), low = small * high;  // the sigmoids of the argument's magnitude and its negative
        Vec gate = x < 0 ? low : high;
        store(output + at, x * gate, count);
        store(slope + at, gate + x * low * high * (LINEAR + 3 * CUBIC * x * x), count);
      });
    }
}

// Each thread takes a band of columns, so the bias's gradient does not depend on their number.
extern "C" void backward(const Backward& call, int threads) {
  const Index columns = call.columns, band = (columns + 16 * threads - 1) / (16 * threads) * 16;
  std::fill_n(call.of_bias, columns, 0.f);
#pragma omp parallel for num_threads(threads)
  for (Index first = 0; first < columns; first += band)
    for (Index row = 0; row < call.rows; ++row) {
      float *given = call.gradient + row * columns, *slope = call.slope + row * columns;
      float *result = call.of_input + row * columns, *total = call.of_bias;
      across(first, std::min(first + band, columns), [=](Index at, Index count) {
        Vec product = load(given + at, count) * load(slope + at, count);
        store(result + at, product, count);
        store(total + at, load(total + at, count) + product, count);
      });
    }
}
