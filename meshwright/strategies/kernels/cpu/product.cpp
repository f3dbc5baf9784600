// Matrix products, for the shapes of a training step: a few hundred rows against a layer's weights.
//
// A block of b is copied into panels that stay in the second-level cache, and a few rows of a at a time pass over them.
// What will be read next is fetched meanwhile. Each element's sum has one order, whatever the thread count.
#include "reals.h"
#include "units.h"

namespace {

#ifdef __AVX512F__
constexpr Index VECTORS = 4, BLOCK_FLOATS = 128 * 1024;
#else
constexpr Index VECTORS = 2, BLOCK_FLOATS = 72 * 1024;
#endif

// A tile of ROWS x PANEL sums fills the registers. A STRIP of rows is copied at a time, where a is transposed.
// A step takes one word of each operand, and a block has at most MOST_STEPS.
constexpr Index ROWS = 6, PANEL = VECTORS * LANES, STRIP = 8 * ROWS, MOST_STEPS = 384, ROWS_AHEAD = 8;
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
template <typename T>
struct Matrix {
  T* data;
  Index row_stride, column_stride;
  T* at(Index row, Index column) const { return data + row * row_stride + column * column_stride; }
  Matrix from(Index row, Index column) const { return {at(row, column), row_stride, column_stride}; }
};

// Where sums go, which is one of these.
struct Results {
  Matrix<float> floats;
  Matrix<Real> reals;
  Matrix<double> units;  // they are rounded as Reals, and added to these
  float scale, limit;    // of the units
  Results from(Index row, Index column) const {
    return {floats.from(row, column), reals.from(row, column), units.from(row, column), scale, limit};
  }
  // Calls `work` with their matrix, and with what puts a vector's first lanes at a place in it.
  template <typename Work>
  [[gnu::always_inline]] void visit(Work work) const {
    auto plainly = [](auto* to, Vec x, Index count) { store(to, x, count); };
    if (floats.data) work(floats, plainly);
    else if (PACK > 1 && reals.data) work(reals, plainly);
    else work(units, [this](double* to, Vec x, Index count) { add_in_units(to, rounded(x), count, scale, limit); });
  }
};

// Walks over a corner of a matrix and asks the cache for it, a line at a time.
struct Fetcher {
  static constexpr Index BYTES = LINE * sizeof(float);
  char *next = nullptr, *run_end = nullptr;
  Index run = 0, stride = 0, lines = 0;

  Fetcher() = default;
  template <typename T>
  Fetcher(Matrix<T> x, Index height, Index width) : next(reinterpret_cast<char*>(x.data)) {
    const bool by_rows = x.column_stride == 1;
    run = pieces((by_rows ? width : height) * sizeof(T), BYTES) * BYTES;
    stride = (by_rows ? x.row_stride : x.column_stride) * sizeof(T);
    run_end = next + run, lines = run / BYTES * (by_rows ? height : width);
  }
  void fetch_line() {
    __builtin_prefetch(next, 0, 2);
    --lines, next += BYTES;
    if (next == run_end) run_end += stride, next = run_end - run;
  }
};

// Some rows of a product: c = start + a times the panels. `start` is earlier sums, a bias with a row stride of 0, or none.
struct Band {
  Results c;
  Matrix<float> start;
  Matrix<Real> a;  // a column is a step
  float* panels;
  Index steps, width;
};

// For sums that lie at the edge of c, or that go to units.
[[gnu::noinline]] void put_slowly(const Band& band, Index column, float* sums, Index height) {
  const Matrix<float> start = band.start.from(0, column);
  band.c.visit([=, width = std::min(band.width - column, PANEL)](auto to, auto put) {
    for (Index i = 0; i < height; ++i)
      across(0, width, [=](Index at, Index count) {
        const Vec some = vec(sums + i * PANEL + at);
        put(to.at(i, column) + at, start.data ? some + load(start.at(i, 0) + at, count) : some, count);
      });
  });
}

// A function of its own, and with a strip's strides known, so that its loop has all that it needs in registers.
template <Index HEIGHT, bool IN_STRIP>
[[gnu::noinline]] void tile(const Band& band, Index column, Fetcher& ahead) {
  band.c.visit([=](auto to, auto) __attribute__((always_inline)) {
    for (Index i = 0; i < HEIGHT && sizeof *to.data < sizeof(double); ++i)  // units are too many lines to ask for at once
      for (Index j = 0; j < PANEL; j += Fetcher::BYTES / sizeof *to.data) __builtin_prefetch(to.at(i, 0) + column + j, 1);
  });
  Vec sums[HEIGHT][VECTORS] = {};
  Real* left = band.a.data;
  Index steps = band.steps;
  float* panel = band.panels + column * steps;
  const Index row_stride = IN_STRIP ? PACK : band.a.row_stride;
  auto add_step = [&]() __attribute__((always_inline)) {
    if (PANEL > LINE && ASKS_AHEAD)  // any processor keeps up with one line a step
      for (Index j = 0; j < PANEL; j += LINE) __builtin_prefetch(panel + 2 * ROWS_AHEAD * PANEL + j);
#pragma GCC unroll 2
    for (Index turn = 0; turn < TURNS; ++turn) {
      Vec right[VECTORS];
      for (Index j = 0; j < VECTORS; ++j) right[j] = vec(panel + j * LANES);
      for (Index i = 0; i < HEIGHT; ++i)
        for (Index j = 0; j < VECTORS; ++j) sums[i][j] = add_turn(turn, sums[i][j], right[j], left + i * row_stride);
      asm("" : "+r"(panel), "+r"(left));  // or the compiler keeps an address for each operand, and runs out of registers
    }
    left += PACK * (IN_STRIP ? ROWS : 1), panel += PANEL;
  };
  Fetcher own = ahead;  // in registers
  for (; steps >= PACE && own.lines > 0; steps -= PACE) {
    own.fetch_line();
#pragma GCC unroll 4
    for (Index step = 0; step < PACE; ++step) add_step();
  }
  ahead = own;
#pragma GCC unroll 2
  for (; steps; --steps) add_step();
  auto put = [&](auto to) __attribute__((always_inline)) {
#pragma GCC unroll 6
    for (Index i = 0; i < HEIGHT; ++i)
#pragma GCC unroll 4
      for (Index j = 0; j < VECTORS; ++j) store(to.data + i * to.row_stride + j * LANES, sums[i][j], LANES);
  };
  if (band.width - column < PANEL || band.c.units.data) {
    float spilled[HEIGHT * PANEL];
    put(Matrix<float>{spilled, PANEL, 1});
    return put_slowly(band, column, spilled, HEIGHT);
  }
  if (const Matrix<float> start = band.start; start.data) {
#pragma GCC unroll 6
    for (Index i = 0; i < HEIGHT; ++i)
      for (Index j = 0; j < VECTORS; ++j) sums[i][j] += vec(start.data + i * start.row_stride + column + j * LANES);
  }
  if (PACK > 1 && band.c.reals.data) put(band.c.reals.from(0, column));
  else put(band.c.floats.from(0, column));
}

template <bool S>
constexpr decltype(&tile<1, S>) TILES[] = {nullptr, tile<1, S>, tile<2, S>, tile<3, S>, tile<4, S>, tile<5, S>, tile<6, S>};

// Panels of PANEL columns, one after the other. The last is padded with zeros.
void copy_panels(float* to, Matrix<Real> b, Index depth, Index width) {
  const Index steps = pieces(depth, PACK), whole = width / PANEL * PANEL;
  auto place = [=](Index step, Index column) { return to + column / PANEL * PANEL * steps + step * PANEL + column % PANEL; };
  auto word_at = [=](Index step, Index column) { return word(b.at(step * PACK, column), b.row_stride, step * PACK + 1 < depth); };
  if (b.column_stride == 1)
    for (Index first = 0; first < steps; first += ROWS_AHEAD)
      for (Index column = 0; column < whole; column += PANEL)
        for (Index step = first; step < std::min(steps, first + ROWS_AHEAD); ++step) {
          Real* from = b.data + step * PACK * b.row_stride + column;
          for (Index row = ROWS_AHEAD * PACK; row < (ROWS_AHEAD + 1) * PACK; ++row)
            for (Index j = 0; j < PANEL; j += LINE * PACK) __builtin_prefetch(from + row * b.row_stride + j);
          for (Index j = 0; j < PANEL; j += LANES)
            vec(to + column * steps + step * PANEL + j) = words(from + j, b.row_stride, step * PACK + 1 < depth, LANES);
        }
  else
    for (Index column = 0; column < whole; column += PANEL) {
      const Index stride = b.column_stride / PACK, turned = b.column_stride % PACK ? 0 : depth / PACK / LANES * LANES;
      for (Index step = 0; step < turned; step += LANES)
        for (Index j = 0; j < PANEL; j += LANES) {
          float* from = reinterpret_cast<float*>(b.data) + step + (column + j) * stride;
          for (Index i = 0; i < LANES * LANES / LINE && ASKS_AHEAD; ++i)
            __builtin_prefetch(from + (PANEL + i + step % LINE / 2) * stride);
          turn(to + column * steps + step * PANEL + j, PANEL, from, stride);
        }
      for (Index step = turned; step < steps; ++step)
        for (Index i = column; i < column + PANEL; ++i) *place(step, i) = word_at(step, i);
    }
  for (Index step = 0; step < steps && whole < width; ++step)
    for (Index column = whole; column < whole + PANEL; ++column) *place(step, column) = column < width ? word_at(step, column) : 0;
}

// For each ROWS rows of a transposed a, their words step by step, with room to copy them eight at a time.
void copy_strip(float* to, Matrix<Real> a, Index height, Index depth) {
  const Index steps = pieces(depth, PACK);
  float paired[STRIP];
  for (Index step = 0; step < steps; ++step) {
    Real* first = a.data + step * PACK * a.column_stride;
    for (Index later = ROWS_AHEAD * PACK; later < (ROWS_AHEAD + 1) * PACK; ++later)
      for (Index row = 0; row < height + LINE; row += LINE * PACK) __builtin_prefetch(first + later * a.column_stride + row);
    across(0, PACK > 1 ? height : 0, [&](Index at, Index count) {
      vec(paired + at) = words(first + at, a.column_stride, step * PACK + 1 < depth, count);
    });
    float* from = PACK > 1 ? paired : reinterpret_cast<float*>(first);
    Index row = 0;
    for (; row + 8 <= height; row += ROWS) std::memcpy(to + row * (steps + 1) + step * ROWS, from + row, 8 * sizeof(float));
    for (; row < height; row += ROWS) std::copy_n(from + row, height - row, to + row * (steps + 1) + step * ROWS);
  }
}

// Rows whose last word is half empty get a zero there, as what follows them may be no number.
Matrix<Real> in_whole_words(float* spare, Matrix<Real> a, Index height, Index depth) {
  if (depth % PACK == 0) return {a.data, a.row_stride, PACK};
  const Matrix<Real> copy{reinterpret_cast<Real*>(spare), depth + 1, PACK};
  std::memset(spare, 0, height * copy.row_stride * sizeof(Real));
  for (Index row = 0; row < height; ++row) std::memcpy(copy.at(row, 0), a.at(row, 0), depth * sizeof(Real));
  return copy;
}

// c = start + a times b.
struct Product {
  Results c;
  Matrix<float> start;
  Matrix<Real> a, b;
  Index height, depth, width;

  Product rows(Index first, Index count) const {
    return {c.from(first, 0), start.from(first, 0), a.from(first, 0), b, std::min(count, height - first), depth, width};
  }
  Product columns(Index first, Index count) const {
    return {c.from(0, first), start.from(0, first), a, b.from(0, first), height, depth, std::min(count, width - first)};
  }
  Product terms(Index first, Index count) const {
    return {c, start, a.from(0, first), b.from(first, 0), height, std::min(count, depth - first), width};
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

// The corner of a product whose b fills the panels once. A transposed a is copied for each, so those are wide and shallow.
Product first_block(const Product& whole) {
  const Index depth = piece_size(whole.depth, PACK * (whole.is_transposed() ? MOST_STEPS * 2 / 3 : MOST_STEPS), PACK * LINE);
  const Index width = piece_size(whole.width, BLOCK_FLOATS / std::max(depth / PACK, MOST_STEPS / 4), PANEL);
  return whole.columns(0, width).terms(0, depth);
}

// The floats that a product's sums need between its blocks, if c cannot hold them.
Index room_between_blocks(const Product& whole) {
  const Product first = first_block(whole);
  return whole.c.floats.data || first.depth == whole.depth ? 0 : whole.height * first.width;
}

void cut_into_blocks(const Product& whole, std::vector<Product>& blocks, float* room) {
  const Index depth = first_block(whole).depth, width = first_block(whole).width;
  for (Index column = 0; column < whole.width; column += width)
    for (Index first = 0; first < whole.depth; first += depth) {
      Product block = whole.columns(column, width).terms(first, depth);
      const Matrix<float> so_far = whole.c.floats.data ? block.c.floats : Matrix<float>{room, width, 1};
      if (first) block.start = so_far;
      if (first + depth < whole.depth) block.c = {so_far};
      blocks.push_back(block);
    }
}

void multiply_block(const Product& block, Fetcher next_b) {
  const auto [c, start, a, b, height, depth, width] = block;
  const bool transposed = block.is_transposed();
  const Index steps = pieces(depth, PACK), panel_floats = steps * pieces(width, PANEL) * PANEL;
  const Index at_once = transposed ? STRIP : ROWS;
  float *panels = scratch(panel_floats + STRIP * (steps + 1)), *strip = panels + panel_floats;
  copy_panels(panels, b, depth, width);
  Fetcher next_a;
  for (Index row = 0, rows; row < height; row += rows) {
    const Index left = height - row;
    rows = transposed || left > 2 * ROWS ? std::min(ROWS, left) : pieces(left, pieces(left, ROWS));  // a low tile is slow
    if (transposed && row % STRIP == 0) copy_strip(strip, a.from(row, 0), std::min(STRIP, left), depth);
    if (!transposed || row % STRIP == 0) next_a = Fetcher(a.from(row + at_once, 0), std::min(at_once, left - at_once), depth);
    const Matrix<Real> in_strip{reinterpret_cast<Real*>(strip + row % STRIP * (steps + 1)), PACK, ROWS * PACK};
    const Matrix<Real> own = transposed ? in_strip : in_whole_words(strip, a.from(row, 0), rows, depth);
    const Band band{c.from(row, 0), start.from(row, 0), own, panels, steps, width};
    Fetcher next_c(c.units.from(row + rows, 0), c.units.data ? std::min(ROWS, left - rows) : 0, width);
    for (Index column = 0; column < width; column += PANEL) {
      Fetcher& ahead = next_c.lines > 0 ? next_c : next_a.lines > 0 ? next_a : next_b;
      (transposed ? TILES<true> : TILES<false>)[rows](band, column, ahead);
    }
  }
}

void multiply(const std::vector<Product>& products, int threads) {
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) {
    static thread_local std::vector<float> room;
    std::vector<Product> shares, blocks;
    for (const Product& whole : products) {
      if (whole.is_empty() || share_of(whole, thread, threads).is_empty()) continue;
      shares.push_back(share_of(whole, thread, threads));
      room.resize(std::max<Index>(room.size(), room_between_blocks(shares.back())));
    }
    for (const Product& share : shares) cut_into_blocks(share, blocks, room.data());
    for (auto block = blocks.begin(); block != blocks.end(); ++block) {
      const auto next = block + 1;
      multiply_block(*block, next == blocks.end() ? Fetcher() : Fetcher(next->b, next->depth, next->width));
    }
  }
}

// One of `floats`, `reals` and `units` is c. Only the products of experts read `ends`, `experts` and `expert_stride`.
struct Call {
  Real *a, *b, *reals;
  float *floats, *start;
  double* units;
  int32_t* ends;
  Index height, depth, width, c_row, start_row, a_row, a_column, b_row, b_column, experts, expert_stride;
  double scale, limit;

  template <typename T>
  static Matrix<T> by_rows(T* data, Index stride) { return data ? Matrix<T>{data, stride, 1} : Matrix<T>{}; }

  Product whole() const {
    const Results c{by_rows(floats, c_row), by_rows(reals, c_row), by_rows(units, c_row), float(scale), float(limit)};
    return {c, by_rows(start, start_row), {a, a_row, a_column}, {b, b_row, b_column}, height, depth, width};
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
    Product own = call.whole().terms(first, count);
    own.c.floats.data += offset, own.start = own.c.floats;
    return own;
  });
}
