// Rotary positions on tensors of four dims, of which the last is dense. The result is dense throughout.
#include "reals.h"

struct Call { Real *input, *output; float *cos, *sin; Index shape[4], strides[3][3]; };  // of the input and the tables

template <bool BACKWARD>
static void turn_rows(const Call& call, int threads) {
  const Index middle = call.shape[1], inner = call.shape[2], half = call.shape[3] / 2;
#pragma omp parallel for num_threads(threads)
  for (Index outer = 0; outer < call.shape[0] * middle; ++outer)
    for (Index k = 0; k < inner; ++k) {
      auto row = [&](int input) {
        const Index* strides = call.strides[input];
        return outer / middle * strides[0] + outer % middle * strides[1] + k * strides[2];
      };
      Real *x = call.input + row(0), *y = call.output + (outer * inner + k) * 2 * half;
      float *cos = call.cos + row(1), *sin = call.sin + row(2);
      across(0, half, [=](Index at, Index count) {
        const Vec first = load(x + at, count), second = load(x + half + at, count);
        const Vec early = -load(sin + at, count), late = load(sin + half + at, count);
        store(y + at, first * load(cos + at, count) + second * (BACKWARD ? late : early), count);
        store(y + half + at, second * load(cos + half + at, count) + first * (BACKWARD ? early : late), count);
      });
    }
}

extern "C" void forward(const Call& call, int threads) { turn_rows<false>(call, threads); }
extern "C" void backward(const Call& call, int threads) { turn_rows<true>(call, threads); }
