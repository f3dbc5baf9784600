// gate * sigmoid(linear * gate + cubic * gate^3) * up, and its gradients, on rows that lie any distance apart.
#include "reals.h"

constexpr Index STRETCH = 256;

template <int INPUTS>
struct Call { Real *inputs[INPUTS], *output; Index rows, columns, strides[INPUTS]; double linear, cubic; };

// Calls `finish` with each vector's place, the gate, and the sigmoids of its argument and of that's negative.
// Two short loops over a stretch of a row, as a processor overlaps the turns of one long loop badly.
template <int INPUTS, typename Finish>
[[gnu::always_inline]] inline void over_row(const Call<INPUTS>& call, Index row, Finish finish) {
  const float linear = call.linear, cubic = call.cubic;
  Real* gate = call.inputs[0] + row * call.strides[0];
  float powers[STRETCH], *smalls = powers;
  for (Index first = 0; first < call.columns; first += STRETCH) {
    const Index end = std::min(first + STRETCH, call.columns);
    across(first, end, [=](Index at, Index count) {
      const Vec x = load(gate + at, count), argument = x * (linear + cubic * x * x);
      vec(smalls + at - first) = exponential((Vec)((IntVec)argument | INT32_MIN));  // of minus its magnitude
    });
    across(first, end, [=](Index at, Index count) {
      const Vec x = load(gate + at, count), small = vec(smalls + at - first), high = 1 / (1 + small), low = small * high;
      finish(at, count, x, x < 0 ? low : high, x < 0 ? high : low);
    });
  }
}

extern "C" void forward(const Call<2>& call, int threads) {
#pragma omp parallel for num_threads(threads)
  for (Index row = 0; row < call.rows; ++row) {
    Real *up = call.inputs[1] + row * call.strides[1], *y = call.output + row * call.columns;
    over_row(call, row, [=](Index at, Index count, Vec x, Vec sigmoid, Vec) {
      store(y + at, x * sigmoid * load(up + at, count), count);
    });
  }
}

extern "C" void backward(const Call<3>& call, int threads) {
  const float linear = call.linear, cubic = call.cubic;
#pragma omp parallel for num_threads(threads)
  for (Index row = 0; row < call.rows; ++row) {
    Real *up = call.inputs[1] + row * call.strides[1], *given = call.inputs[2] + row * call.strides[2];
    Real *of_gate = call.output + row * 2 * call.columns, *of_up = of_gate + call.columns;
    over_row(call, row, [=](Index at, Index count, Vec x, Vec sigmoid, Vec rest) {
      const Vec gradient = load(given + at, count), slope = sigmoid + x * sigmoid * rest * (linear + 3 * cubic * x * x);
      store(of_gate + at, slope * load(up + at, count) * gradient, count);
      store(of_up + at, x * sigmoid * gradient, count);
    });
  }
}
