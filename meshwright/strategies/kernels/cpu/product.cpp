// Matrix products in float32, for the shapes of a training step: a few hundred rows against a layer's weights.
//
// A block of b is copied into panels that stay in the second-level cache, and a few rows of a at a time pass over them.
// Each element's sum has one order, whatever the thread count.
#include "vectors.h"

namespace {

#ifdef __AVX512F__
constexpr Index WIDE = 16, VECTORS = 4, BLOCK_FLOATS = 128 * 1024;
#else
constexpr Index WIDE = 8, VECTORS = 2, BLOCK_FLOATS = 72 * 1024;
#endif
typedef float Wide __attribute__((vector_size(4 * WIDE), aligned(4), may_alias));

// A tile of ROWS x PANEL sums fills the registers. A STRIP of rows is copied at a time, where a is transposed.
constexpr Index ROWS = 6, PANEL = VECTORS * WIDE, STRIP = 16 * ROWS, MOST_DEPTH = 384, ROWS_AHEAD = 8, LINE = 16;

Wide& wide(float* at) { return *reinterpret_cast<Wide*>(at); }
Index pieces(Index size, Index most) { return (size + most - 1) / most; }

// The size of even pieces of about `most`, as a multiple of `unit`.
Index piece_size(Index size, Index most, Index unit) { return pieces(pieces(size, pieces(size, most)), unit) * unit; }

// One of its strides is 1.
struct Matrix {
  float* data;
  Index row_stride, column_stride;
  float* at(Index row, Index column) const { return data + row * row_stride + column * column_stride; }
  Matrix from(Index row, Index column) const { return {at(row, column), row_stride, column_stride}; }
};

// c = start + a times a panel. `start` is c itself, a bias with a row stride of 0, or null. `next` is fetched meanwhile.
template <Index HEIGHT>
[[gnu::noinline]] void tile(Matrix c, Matrix start, Matrix a, float* panel, Index depth, Index width, float* next) {
  for (Index i = 0; i < HEIGHT; ++i)
    for (Index j = 0; j < PANEL; j += LINE) __builtin_prefetch(c.at(i, 0) + j, 1);
  Wide sums[HEIGHT][VECTORS] = {};
  float* left = a.data;
#pragma GCC unroll 4
  for (Index step = 0; step < depth; ++step, left += a.column_stride, panel += PANEL) {
    __builtin_prefetch(next + step);
    for (Index j = 0; j < PANEL; j += LINE) __builtin_prefetch(panel + 2 * ROWS_AHEAD * PANEL + j);
    Wide right[VECTORS];
    for (Index j = 0; j < VECTORS; ++j) right[j] = wide(panel + j * WIDE);
    for (Index i = 0; i < HEIGHT; ++i)
      for (Index j = 0; j < VECTORS; ++j) sums[i][j] += right[j] * left[i * a.row_stride];
  }
  float edge[HEIGHT][PANEL];
#pragma GCC unroll 6
  for (Index i = 0; i < HEIGHT; ++i) {
    float *out = c.data + i * c.row_stride, *first = start.data + i * start.row_stride;
#pragma GCC unroll 4
    for (Index j = 0; j < VECTORS; ++j)
      if (width < PANEL) wide(edge[i] + j * WIDE) = sums[i][j];
      else wide(out + j * WIDE) = start.data ? wide(first + j * WIDE) + sums[i][j] : sums[i][j];
  }
  for (Index i = 0; i < HEIGHT && width < PANEL; ++i)
    for (Index j = 0; j < width; ++j) *c.at(i, j) = start.data ? *start.at(i, j) + edge[i][j] : edge[i][j];
}

constexpr decltype(&tile<1>) TILES[] = {nullptr, tile<1>, tile<2>, tile<3>, tile<4>, tile<5>, tile<6>};

// Panels of PANEL columns, one after the other. The last is padded with zeros.
void copy_panels(float* to, Matrix b, Index depth, Index width) {
  const Index whole = width / PANEL * PANEL, turned = depth / LANES * LANES;
  auto place = [=](Index step, Index column) { return to + column / PANEL * PANEL * depth + step * PANEL + column % PANEL; };
  if (b.column_stride == 1)
    for (Index step = 0; step < depth; ++step)
      for (Index column = 0; column < whole; column += WIDE) {
        __builtin_prefetch(b.at(step + ROWS_AHEAD, column));
        wide(place(step, column)) = wide(b.data + step * b.row_stride + column);
      }
  else
    for (Index column = 0; column < whole; column += LANES) {
      for (Index step = 0; step < turned; step += LANES) {
        for (Index i = 0; i < LANES / 2; ++i) __builtin_prefetch(b.at(step, column + LANES + i + step % LINE / 2));
        turn(place(step, column), PANEL, b.at(step, column), b.column_stride);
      }
      for (Index step = turned; step < depth; ++step)
        for (Index i = column; i < column + LANES; ++i) *place(step, i) = *b.at(step, i);
    }
  for (Index step = 0; step < depth && whole < width; ++step)
    for (Index column = whole; column < whole + PANEL; ++column) *place(step, column) = column < width ? *b.at(step, column) : 0;
}

// For each ROWS rows of a transposed a, their values step by step, with room for a whole vector to spill over.
void copy_strip(float* to, Matrix a, Index height, Index depth) {
  for (Index step = 0; step < depth; ++step) {
    for (Index row = 0; row < height + LINE; row += LINE) __builtin_prefetch(a.at(row, step + ROWS_AHEAD));
    for (Index row = 0; row < height; row += ROWS)
      vec(to + row * (depth + 1) + step * ROWS) = load(a.data + step * a.column_stride + row, std::min(LANES, height - row));
  }
}

void multiply(Matrix c, Matrix start, Matrix a, Matrix b, Index height, Index depth, Index width) {
  const Index block_depth = piece_size(depth, MOST_DEPTH, LINE);
  const Index block_width = piece_size(width, BLOCK_FLOATS / std::max(block_depth, MOST_DEPTH / 4), PANEL);
  float *panels = scratch(block_depth * block_width + STRIP * (block_depth + 1)), *strip = panels + block_depth * block_width;
  const bool transposed = a.column_stride != 1;
  for (Index column = 0; column < width; column += block_width)
    for (Index step = 0; step < depth; step += block_depth) {
      const Index steps = std::min(block_depth, depth - step), columns = std::min(block_width, width - column);
      const Matrix first = step ? c : start;
      copy_panels(panels, b.from(step, column), steps, columns);
      for (Index row = 0; row < height; row += ROWS) {
        if (transposed && row % STRIP == 0) copy_strip(strip, a.from(row, step), std::min(STRIP, height - row), steps);
        const Matrix left = transposed ? Matrix{strip + row % STRIP * (steps + 1), 1, ROWS} : a.from(row, step);
        for (Index at = 0; at < columns; at += PANEL)
          TILES[std::min(ROWS, height - row)](c.from(row, column + at), first.data ? first.from(row, column + at) : first,
                                              left, panels + at * steps, steps, columns - at, transposed ? left.data : a.at(row + ROWS + at / PANEL % ROWS, step));
      }
    }
}

// c is dense, and no side is empty.
struct Call {
  float *c, *start, *a, *b;
  Index height, depth, width, has_start, start_row, a_row, a_column, b_row, b_column;
};

}  // namespace

// Threads share out the longer side of c.
extern "C" void product(const Call& call, int threads) {
  const Matrix c{call.c, call.width, 1}, start{call.start, call.start_row, 1};
  const Matrix a{call.a, call.a_row, call.a_column}, b{call.b, call.b_row, call.b_column};
  const bool by_rows = call.height > call.width;
  const Index side = by_rows ? call.height : call.width, share = piece_size(side, pieces(side, threads), by_rows ? ROWS : PANEL);
#pragma omp parallel for num_threads(threads)
  for (Index first = 0; first < side; first += share) {
    const Index row = by_rows ? first : 0, column = first - row, count = std::min(share, side - first);
    multiply(c.from(row, column), call.has_start ? start.from(row, column) : Matrix{}, a.from(row, 0), b.from(0, column),
             by_rows ? count : call.height, call.depth, by_rows ? call.width : count);
  }
}
