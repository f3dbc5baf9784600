// Matrix products in float32, for the shapes of a training step: a few hundred rows against a layer's weights.
//
// A block of b is copied into panels that stay in the second-level cache, and a few rows of a at a time pass over them.
// What will be read next is fetched meanwhile. Each element's sum has one order, whatever the thread count.
#include "vectors.h"

namespace {

#ifdef __AVX512F__
constexpr Index VECTORS = 4, BLOCK_FLOATS = 128 * 1024;
#else
constexpr Index VECTORS = 2, BLOCK_FLOATS = 72 * 1024;
#endif

// A tile of ROWS x PANEL sums fills the registers. A STRIP of rows is copied at a time, where a is transposed.
constexpr Index ROWS = 6, PANEL = VECTORS * LANES, STRIP = 32 * ROWS, MOST_DEPTH = 384, ROWS_AHEAD = 8;
constexpr Index PACE = 4;  // a tile's steps for each cache line that it fetches ahead

Index pieces(Index size, Index most) { return (size + most - 1) / most; }

// The size of even pieces of about `most`, as a multiple of `unit`.
Index piece_size(Index size, Index most, Index unit) { return pieces(pieces(size, pieces(size, most)), unit) * unit; }

// Whether to ask ahead for what is in the second-level cache already. AMD's cores gain by it, and Intel's lose.
#ifdef __AVX512F__
const bool ASKS_AHEAD = (__builtin_cpu_init(), !__builtin_cpu_is("intel"));
#else
constexpr bool ASKS_AHEAD = true;
#endif

// One of its strides is 1, or else it is all zeros and stands for no matrix.
struct Matrix {
  float* data;
  Index row_stride, column_stride;
  float* at(Index row, Index column) const { return data + row * row_stride + column * column_stride; }
  Matrix from(Index row, Index column) const { return {at(row, column), row_stride, column_stride}; }
};

// Walks over a corner of a matrix and asks the cache for it, a line at a time.
struct Fetcher {
  float *next = nullptr, *run_end = nullptr;
  Index run = 0, stride = 0, lines = 0;

  Fetcher() = default;
  Fetcher(Matrix x, Index height, Index width) : next(x.data) {
    const bool by_rows = x.column_stride == 1;
    run = pieces(by_rows ? width : height, LINE) * LINE, stride = by_rows ? x.row_stride : x.column_stride;
    run_end = next + run, lines = run / LINE * (by_rows ? height : width);
  }
  void fetch_line() {
    __builtin_prefetch(next, 0, 2);
    --lines, next += LINE;
    if (next == run_end) run_end += stride, next = run_end - run;
  }
};

// c = start + a times a panel. `start` is c itself, a bias with a row stride of 0, or none.
template <Index HEIGHT>
[[gnu::always_inline]] inline void tile(Matrix c, Matrix start, Matrix a, float* panel, Index depth, Index width,
                                        Fetcher& ahead) {
  for (Index i = 0; i < HEIGHT; ++i)
    for (Index j = 0; j < PANEL; j += LINE) __builtin_prefetch(c.at(i, 0) + j, 1);
  Vec sums[HEIGHT][VECTORS] = {};
  float* left = a.data;
  auto add_step = [&]() __attribute__((always_inline)) {
    if (PANEL > LINE && ASKS_AHEAD)  // any processor keeps up with one line a step
      for (Index j = 0; j < PANEL; j += LINE) __builtin_prefetch(panel + 2 * ROWS_AHEAD * PANEL + j);
    Vec right[VECTORS];
    for (Index j = 0; j < VECTORS; ++j) right[j] = vec(panel + j * LANES);
    for (Index i = 0; i < HEIGHT; ++i)
      for (Index j = 0; j < VECTORS; ++j) sums[i][j] += right[j] * left[i * a.row_stride];
    left += a.column_stride, panel += PANEL;
  };
  Fetcher own = ahead;  // in registers
  for (; depth >= PACE && own.lines > 0; depth -= PACE) {
    own.fetch_line();
#pragma GCC unroll 4
    for (Index step = 0; step < PACE; ++step) add_step();
  }
  ahead = own;
#pragma GCC unroll 2
  for (; depth; --depth) add_step();
  float edge[HEIGHT][PANEL];  // for a panel that ends beyond c
  const bool is_whole = width >= PANEL;
  if (is_whole && start.data) {
#pragma GCC unroll 6
    for (Index i = 0; i < HEIGHT; ++i)
      for (Index j = 0; j < VECTORS; ++j) sums[i][j] += vec(start.data + i * start.row_stride + j * LANES);
  }
  float* out = is_whole ? c.data : edge[0];
  const Index stride = is_whole ? c.row_stride : PANEL;
#pragma GCC unroll 6
  for (Index i = 0; i < HEIGHT; ++i)
    for (Index j = 0; j < VECTORS; ++j) vec(out + i * stride + j * LANES) = sums[i][j];
  for (Index i = 0; i < HEIGHT && !is_whole; ++i)
    for (Index j = 0; j < width; ++j) *c.at(i, j) = start.data ? *start.at(i, j) + edge[i][j] : edge[i][j];
}

// HEIGHT rows of c. The second fetcher starts when the first is done.
template <Index HEIGHT>
[[gnu::noinline]] void band(const Matrix& c, const Matrix& start, const Matrix& a, float* panels, Index depth,
                            Index width, Fetcher& first, Fetcher& second) {
  for (Index at = 0; at < width; at += PANEL)
    tile<HEIGHT>(c.from(0, at), start.from(0, at), a, panels + at * depth, depth, width - at,
                 first.lines > 0 ? first : second);
}

constexpr decltype(&band<1>) BANDS[] = {nullptr, band<1>, band<2>, band<3>, band<4>, band<5>, band<6>};

// Panels of PANEL columns, one after the other. The last is padded with zeros.
void copy_panels(float* to, Matrix b, Index depth, Index width) {
  const Index whole = width / PANEL * PANEL, turned = depth / LANES * LANES;
  auto place = [=](Index step, Index column) { return to + column / PANEL * PANEL * depth + step * PANEL + column % PANEL; };
  if (b.column_stride == 1)
    for (Index first = 0; first < depth; first += ROWS_AHEAD)
      for (Index column = 0; column < whole; column += PANEL)
        for (Index step = first; step < std::min(depth, first + ROWS_AHEAD); ++step) {
          float* from = b.data + step * b.row_stride + column;
          for (Index j = 0; j < PANEL; j += LINE) __builtin_prefetch(from + ROWS_AHEAD * b.row_stride + j);
          for (Index j = 0; j < PANEL; j += LANES) vec(to + column * depth + step * PANEL + j) = vec(from + j);
        }
  else
    for (Index column = 0; column < whole; column += PANEL) {
      for (Index step = 0; step < turned; step += LANES)
        for (Index j = 0; j < PANEL; j += LANES) {
          float* from = b.data + step + (column + j) * b.column_stride;
          for (Index i = 0; i < LANES * LANES / LINE && ASKS_AHEAD; ++i)
            __builtin_prefetch(from + (PANEL + i + step % LINE / 2) * b.column_stride);
          turn(to + column * depth + step * PANEL + j, PANEL, from, b.column_stride);
        }
      for (Index step = turned; step < depth; ++step)
        for (Index i = column; i < column + PANEL; ++i) *place(step, i) = *b.at(step, i);
    }
  for (Index step = 0; step < depth && whole < width; ++step)
    for (Index column = whole; column < whole + PANEL; ++column) *place(step, column) = column < width ? *b.at(step, column) : 0;
}

// For each ROWS rows of a transposed a, their values step by step, with room to copy them eight at a time.
void copy_strip(float* to, Matrix a, Index height, Index depth) {
  for (Index step = 0; step < depth; ++step) {
    float* from = a.data + step * a.column_stride;
    for (Index row = 0; row < height + LINE; row += LINE) __builtin_prefetch(from + ROWS_AHEAD * a.column_stride + row);
    Index row = 0;
    for (; row + 8 <= height; row += ROWS) std::memcpy(to + row * (depth + 1) + step * ROWS, from + row, 8 * sizeof(float));
    for (; row < height; row += ROWS) std::copy_n(from + row, height - row, to + row * (depth + 1) + step * ROWS);
  }
}

// c = start + a times b.
struct Product {
  Matrix c, start, a, b;
  Index height, depth, width;

  Product rows(Index first, Index count) const {
    return {c.from(first, 0), start.from(first, 0), a.from(first, 0), b, std::min(count, height - first), depth, width};
  }
  Product columns(Index first, Index count) const {
    return {c.from(0, first), start.from(0, first), a, b.from(0, first), height, depth, std::min(count, width - first)};
  }
  // These steps' terms, added to those before them.
  Product steps(Index first, Index count) const {
    return {c, first ? c : start, a.from(0, first), b.from(first, 0), height, std::min(count, depth - first), width};
  }
  bool is_transposed() const { return a.column_stride != 1; }
  bool is_empty() const { return height <= 0 || depth <= 0 || width <= 0; }
};

// Threads share out the longer side of c.
Product share_of(const Product& whole, Index thread, Index threads) {
  const bool by_rows = whole.height > whole.width;
  const Index side = by_rows ? whole.height : whole.width;
  const Index share = piece_size(side, pieces(side, threads), by_rows ? ROWS : PANEL);
  return by_rows ? whole.rows(thread * share, share) : whole.columns(thread * share, share);
}

// Into products whose b each fills the panels once. A transposed a is copied for each, so those are wide and shallow.
void cut_into_blocks(const Product& whole, std::vector<Product>& blocks) {
  if (whole.is_empty()) return;
  const Index depth = piece_size(whole.depth, whole.is_transposed() ? MOST_DEPTH / 2 : MOST_DEPTH, LINE);
  const Index width = piece_size(whole.width, BLOCK_FLOATS / std::max(depth, MOST_DEPTH / 4), PANEL);
  for (Index column = 0; column < whole.width; column += width)
    for (Index step = 0; step < whole.depth; step += depth) blocks.push_back(whole.columns(column, width).steps(step, depth));
}

void multiply_block(const Product& block, Fetcher next_b) {
  const auto [c, start, a, b, height, depth, width] = block;
  const bool transposed = block.is_transposed();
  const Index panel_floats = depth * pieces(width, PANEL) * PANEL, at_once = transposed ? STRIP : ROWS;
  float *panels = scratch(panel_floats + STRIP * (depth + 1)), *strip = panels + panel_floats;
  copy_panels(panels, b, depth, width);
  Fetcher next_a;
  for (Index row = 0, rows; row < height; row += rows) {
    const Index left = height - row;
    rows = transposed || left > 2 * ROWS ? std::min(ROWS, left) : pieces(left, pieces(left, ROWS));  // a low tile is slow
    if (transposed && row % STRIP == 0) copy_strip(strip, a.from(row, 0), std::min(STRIP, left), depth);
    if (!transposed || row % STRIP == 0) next_a = Fetcher(a.from(row + at_once, 0), std::min(at_once, left - at_once), depth);
    const Matrix own = transposed ? Matrix{strip + row % STRIP * (depth + 1), 1, ROWS} : a.from(row, 0);
    BANDS[rows](c.from(row, 0), start.from(row, 0), own, panels, depth, width, next_a, next_b);
  }
}

void multiply(const std::vector<Product>& products, int threads) {
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) {
    std::vector<Product> blocks;
    for (const Product& whole : products)
      if (!whole.is_empty()) cut_into_blocks(share_of(whole, thread, threads), blocks);
    for (auto block = blocks.begin(); block != blocks.end(); ++block) {
      const auto next = block + 1;
      multiply_block(*block, next == blocks.end() ? Fetcher() : Fetcher(next->b, next->depth, next->width));
    }
  }
}

// c is dense. Only the products of experts read `ends`, `experts` and `expert_stride`.
struct Call {
  float *c, *start, *a, *b;
  int32_t* ends;
  Index height, depth, width, has_start, start_row, a_row, a_column, b_row, b_column, experts, expert_stride;

  Product whole() const {
    const Matrix first = has_start ? Matrix{start, start_row, 1} : Matrix{};
    return {{c, width, 1}, first, {a, a_row, a_column}, {b, b_row, b_column}, height, depth, width};
  }
};

// `part` gives an expert's product from its first row, its count of rows, and the offset of its matrix.
template <typename Part>
void multiply_by_expert(const Call& call, int threads, Part part) {
  std::vector<Product> products;
  for (Index expert = 0, first = 0; expert < call.experts; first = call.ends[expert++])
    products.push_back(part(first, call.ends[expert] - first, expert * call.expert_stride));
  multiply(products, threads);
}

}  // namespace

extern "C" void product(const Call& call, int threads) { multiply({call.whole()}, threads); }

// Each expert has its rows of a and c, and a b of its own.
extern "C" void sorted_product(const Call& call, int threads) {
  multiply_by_expert(call, threads, [&](Index first, Index count, Index offset) {
    Product own = call.whole().rows(first, count);
    own.b.data += offset;
    return own;
  });
}

// Each expert has its steps of a and b, and adds to a c of its own.
extern "C" void add_sorted_gradient(const Call& call, int threads) {
  multiply_by_expert(call, threads, [&](Index first, Index count, Index offset) {
    Product own = call.whole().steps(first, count);
    own.c.data += offset, own.start = own.c;
    return own;
  });
}
