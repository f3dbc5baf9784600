// Causal attention, worked out in float32, for a BLOCK of queries at a time against only the keys that they may see.
//
// Scores are held transposed, a row of BLOCK for each key, so that the softmax needs no work across a vector's lanes.
// A head's tensors are copied into dense sheets, padded with zeros to multiples of BLOCK both ways.
#include <cfloat>
#include <cmath>

#include "reals.h"

namespace {

constexpr Index BLOCK = 2 * LANES, ROWS_AHEAD = 8;
// The heights of tiles, which suit the count of registers. A block is a first tile and some later ones.
constexpr Index FIRST_ROWS = LANES == 8 ? 6 : 8, LATER_ROWS = LANES == 8 ? 5 : 8, LOW_ROWS = LANES / 2;
constexpr Index KEYS = 128;  // that are worked on at a time, while they are in cache
constexpr Index TEAM = 8;    // blocks of queries that take turns at those keys, if a head has more than FEW_FLOATS
constexpr Index FEW_FLOATS = 32 * 1024;

Index padded(Index size) { return (size + BLOCK - 1) / BLOCK * BLOCK; }

template <Index ROWS, bool ADD>
[[gnu::always_inline]] inline void tile(float* c, float* a, Index a_row, Index a_step, float* b, Index depth, Index stride) {
  Vec sums[ROWS][2] = {};
#pragma GCC unroll 2
  for (Index step = 0; step < depth; ++step, a += a_step, b += stride) {
    Vec left = vec(b), right = vec(b + LANES);
    for (Index i = 0; i < ROWS; ++i) {
      sums[i][0] += left * a[i * a_row];
      sums[i][1] += right * a[i * a_row];
    }
  }
  for (Index i = 0; i < ROWS; ++i)
    for (Index half = 0; half < 2; ++half) {
      Vec& out = vec(c + i * stride + half * LANES);
      out = ADD ? out + sums[i][half] : sums[i][half];
    }
}

// c (rows x columns) = a (rows x depth) times b (depth x columns), plus c itself if ADD. b and c are dense.
template <bool ADD>
[[gnu::always_inline]] inline void product(float* c, float* a, Index a_row, Index a_step, float* b, Index rows, Index depth, Index columns) {
  for (Index row = 0; row < rows; row += BLOCK)
    for (Index column = 0; column < columns; column += BLOCK) {
      float *out = c + row * columns + column, *left = a + row * a_row;
      tile<FIRST_ROWS, ADD>(out, left, a_row, a_step, b + column, depth, columns);
      for (Index i = FIRST_ROWS; i < BLOCK; i += LATER_ROWS)
        tile<LATER_ROWS, ADD>(out + i * columns, left + i * a_row, a_row, a_step, b + column, depth, columns);
    }
}

// `group` query heads share a key and value head. `window` is 0 for none, and `span_stride` -1 if there are no spans.
struct Shape { Index batch, heads, length, width, group, keys, window, span_stride; };
struct Layout { Index offset, batch_stride, head_stride, row_stride; };  // of a tensor of Shape, whose last dim is dense

template <int TENSORS>
struct Call {
  Real* tensors[TENSORS];
  float* log_sums;                     // `log_sums` is dense, with a row of `length` for each head
  Index* spans;                        // each query's first key and its own, `span_stride` apart for each sample
  Shape shape;
  Layout layouts[TENSORS];
  double scale, cap;  // `cap` is 0 for none
};

enum { Q, K, V, OUT, D_OUT, D_Q, D_K, D_V };

// Some rows of one head of one tensor.
struct Rows {
  Real* data;
  Index stride, count, width;
  // A head's rows lie too far apart for a processor to fetch them ahead by itself.
  Real* row(Index index) const {
    for (Index at = 0; at < width; at += LINE) __builtin_prefetch(data + (index + ROWS_AHEAD) * stride + at);
    return data + index * stride;
  }
  Rows block(Index first) const { return {data + first * stride, stride, std::min(BLOCK, count - first), width}; }
};

template <int TENSORS>
Rows head_of(const Call<TENSORS>& call, int tensor, Index head) {
  const auto [offset, batch_stride, head_stride, row_stride] = call.layouts[tensor];
  const Shape& shape = call.shape;
  const bool of_keys = tensor == K || tensor == V || tensor == D_K || tensor == D_V;
  const Index heads = of_keys ? shape.heads / shape.group : shape.heads;
  Real* data = call.tensors[tensor] + offset + head / heads * batch_stride + head % heads * head_stride;
  return {data, row_stride, of_keys ? shape.keys : shape.length, shape.width};
}

// The keys of a block of queries: the `seen` from `start` on hold them all, in whole blocks.
struct Reach {
  int32_t firsts[BLOCK], lasts[BLOCK];
  Index start, seen, common_first, common_last;

  template <int TENSORS>
  Reach(const Call<TENSORS>& call, Index head, Index block) {
    const Shape& shape = call.shape;
    for (Index i = 0; i < BLOCK; ++i) {
      const Index query = std::min(block + i, shape.length - 1);
      firsts[i] = 0, lasts[i] = query;
      if (shape.span_stride >= 0) {
        const Index* span = call.spans + head / shape.heads * shape.span_stride + 2 * query;
        firsts[i] = span[0], lasts[i] = span[1];
      }
      if (shape.window) firsts[i] = std::max<Index>(firsts[i], lasts[i] - shape.window + 1);
    }
    start = *std::min_element(firsts, firsts + BLOCK) / BLOCK * BLOCK;
    seen = padded(*std::max_element(lasts, lasts + BLOCK) + 1) - start;
    common_first = *std::max_element(firsts, firsts + BLOCK), common_last = *std::min_element(lasts, lasts + BLOCK);
  }
};

struct Sheet {
  float* data;
  Index rows, columns;
  Sheet(float*& memory, Index height, Index width) : data(memory), rows(padded(height)), columns(padded(width)) {
    memory += rows * columns;
  }
  float* row(Index index) const { return data + index * columns; }
  Sheet from(Index first) const {
    Sheet rest = *this;
    rest.data = row(first), rest.rows -= first;
    return rest;
  }
  void clear() const { std::fill(data, row(rows), 0.f); }
  void read(Rows from, float scale = 1) const {
    if (from.count < rows || from.width < columns) clear();
    for (Index i = 0; i < from.count; ++i) {
      Real* source = from.row(i);
      float* target = row(i);
      across(0, from.width, [=](Index at, Index count) { vec(target + at) = load(source + at, count) * scale; });
    }
  }
  template <typename Scale>
  void write(Rows to, Scale scale_of_row) const {
    for (Index i = 0; i < to.count; ++i) {
      Real* target = to.row(i);
      float *source = row(i), scale = scale_of_row(i);
      across(0, to.width, [=](Index at, Index count) { store(target + at, vec(source + at) * scale, count); });
    }
  }
};

void transpose_block(Sheet turned, Sheet block) {
  for (Index column = 0; column < block.columns; column += LANES)
    for (Index i = 0; i < BLOCK; i += LANES) turn(turned.row(column) + i, BLOCK, block.row(i) + column, block.columns);
}

// For each of the first `seen` rows of `keys`, its products with a transposed block of queries.
[[gnu::noinline]] void against_block(Sheet result, Sheet keys, Index seen, Sheet turned) {
  product<false>(result.data, keys.data, keys.columns, 1, turned.data, seen, keys.columns, BLOCK);
}

// Adds to each query of a block the sum of the first `seen` rows of `values` by its weights.
[[gnu::noinline]] void mix(Sheet result, Sheet weights, Sheet values, Index seen) {
  product<true>(result.data, weights.data, 1, BLOCK, values.data, BLOCK, seen, values.columns);
}

// Adds to each of the first `seen` rows of `totals` the sum of a block's rows by that key's weights.
// Its sums are short, and low tiles leave the registers for starting one while the last is stored.
[[gnu::noinline]] void spread(Sheet totals, Sheet weights, Sheet block, Index seen) {
  const Index columns = block.columns;
  for (Index row = 0; row < seen; row += LOW_ROWS)
    for (Index column = 0; column < columns; column += BLOCK) {
      for (Index i = 0; i < LOW_ROWS; ++i)
        for (Index at = 0; at < BLOCK; at += LINE) __builtin_prefetch(totals.row(row + i + BLOCK) + column + at, 1);
      tile<LOW_ROWS, true>(totals.row(row) + column, weights.row(row), BLOCK, 1, block.data + column, BLOCK, columns);
    }
}

void cap_softly(Sheet scores, Index seen, float cap) {
  const float inverse = 1 / cap;
  for (Index at = 0; at < seen * BLOCK; at += LANES) vec(scores.data + at) = tanh_of(vec(scores.data + at) * inverse) * cap;
}

// Turns scores into the softmax's weights, and the weights' gradients into those of the scores before any cap.
template <bool CAPPED>
void pull_back(Sheet scores, Sheet gradients, Index seen, float* log_sums, float* means, float cap) {
  const float inverse = CAPPED ? 1 / cap : 0;
  for (Index at = 0; at < seen * BLOCK; at += BLOCK)
    for (Index lane = 0; lane < BLOCK; lane += LANES) {
      const Vec score = vec(scores.data + at + lane), weight = exponential(score - vec(log_sums + lane));
      Vec gradient = weight * (vec(gradients.data + at + lane) - vec(means + lane));
      if (CAPPED) gradient *= larger(1.f - (score * inverse) * (score * inverse), Vec{});  // a hidden score is infinite
      vec(scores.data + at + lane) = weight, vec(gradients.data + at + lane) = gradient;
    }
}

// `scores` has the `seen` keys from `start` on.
void hide_unseen(Sheet scores, const Reach& reach, Index start, Index seen) {
  IntVec firsts[2], lasts[2];
  std::memcpy(firsts, reach.firsts, sizeof firsts);
  std::memcpy(lasts, reach.lasts, sizeof lasts);
  for (int32_t key = start; key < start + seen; ++key) {
    if (reach.common_first <= key && key <= reach.common_last) {
      key = reach.common_last;
      continue;
    }
    for (int half = 0; half < 2; ++half) {
      Vec& some = vec(scores.row(key - start) + half * LANES);
      some = (firsts[half] > key) | (lasts[half] < key) ? Vec{} - INFINITY : some;
    }
  }
}

// A block's softmax over the keys so far: each query's largest score, and its sum of terms relative to that.
struct Softmax {
  float tops[BLOCK], totals[BLOCK] = {};
  Softmax() { std::fill_n(tops, BLOCK, -FLT_MAX); }

  // Turns more scores into terms. `out` has the sums of values by the earlier ones, and follows any new top.
  void take(float* scores, Index seen, Sheet out) {
    Vec top[4], part[2] = {};
    for (Index i = 0; i < 4; ++i) top[i] = vec(tops + i % 2 * LANES);
    for (Index at = 0; at < seen * BLOCK; at += 4 * LANES)
      for (Index i = 0; i < 4; ++i) top[i] = larger(vec(scores + at + i * LANES), top[i]);
    for (Index half = 0; half < 2; ++half) top[half] = larger(top[half], top[half + 2]);
    for (Index start = 0; start < seen; start += BLOCK) {  // in levels, so that a long sum keeps its digits
      Vec some[2] = {};
      for (Index key = start; key < start + BLOCK; ++key)
        for (Index half = 0; half < 2; ++half) {
          Vec& score = vec(scores + key * BLOCK + half * LANES);
          some[half] += score = exponential(score - top[half]);
        }
      for (Index half = 0; half < 2; ++half) part[half] += some[half];
    }
    float shrinking[BLOCK];
    for (Index half = 0, at = 0; half < 2; ++half, at += LANES) {
      vec(shrinking + at) = exponential(vec(tops + at) - top[half]);
      vec(totals + at) = vec(totals + at) * vec(shrinking + at) + part[half], vec(tops + at) = top[half];
    }
    for (Index i = 0; i < BLOCK; ++i)
      for (Index at = 0; at < out.columns; at += LANES) vec(out.row(i) + at) *= shrinking[i];
  }
};

// What both passes know of a block of queries.
struct Queries {
  Index first;
  Reach reach;
  Sheet q, turned;

  template <int TENSORS>
  Queries(const Call<TENSORS>& call, Index head, Index own_first, float*& memory)
      : first(own_first), reach(call, head, first), q(memory, BLOCK, call.shape.width),
        turned(memory, call.shape.width, BLOCK) {
    q.read(head_of(call, Q, head).block(first), call.scale);
    transpose_block(turned, q);
  }

  void score(Sheet scores, Sheet k, Index start, Index seen, float cap) const {
    against_block(scores, k.from(start), seen, turned);
    if (cap) cap_softly(scores, seen, cap);
    hide_unseen(scores, reach, start, seen);
  }
};

struct ForwardBlock : Queries {
  Sheet out;
  Softmax softmax;
  ForwardBlock(const Call<4>& call, Index head, Index first, float*& memory)
      : Queries(call, head, first, memory), out(memory, BLOCK, call.shape.width) {
    out.clear();
  }
};

struct BackwardBlock : Queries {
  Sheet d_out, turned_d_out, d_q;
  float log_sums[BLOCK] = {}, means[BLOCK] = {};  // the latter of a query's weights' gradients, by those weights

  BackwardBlock(const Call<8>& call, Index head, Index first, float*& memory)
      : Queries(call, head, first, memory), d_out(memory, BLOCK, call.shape.width),
        turned_d_out(memory, call.shape.width, BLOCK), d_q(memory, BLOCK, call.shape.width) {
    const Rows outputs = head_of(call, OUT, head).block(first);
    d_out.read(head_of(call, D_OUT, head).block(first));
    transpose_block(turned_d_out, d_out);
    d_q.clear();
    for (Index i = 0; i < outputs.count; ++i) {
      Real* out = outputs.row(i);
      float* gradient = d_out.row(i);
      log_sums[i] = call.log_sums[head * call.shape.length + first + i];
      means[i] = row_sum(outputs.width, [=](Index at, Index count) { return load(out + at, count) * vec(gradient + at); });
    }
  }
};

// Gives `work` each block of a head with each run of keys that it sees, and `finish` the block after its last.
template <typename Block, int TENSORS, typename Work, typename Finish>
void by_teams(const Call<TENSORS>& call, Index head, float* spare, Work work, Finish finish) {
  const size_t most = call.shape.keys * call.shape.width > FEW_FLOATS ? TEAM : 1;
  std::vector<Block> team;
  for (Index first = 0; first < call.shape.length; team.clear()) {
    Index start = call.shape.keys, end = 0;
    for (float* memory = spare; team.size() < most && first < call.shape.length; first += BLOCK) {
      const Reach& reach = team.emplace_back(call, head, first, memory).reach;
      start = std::min(start, reach.start), end = std::max(end, reach.start + reach.seen);
    }
    for (Index key = start / KEYS * KEYS; key < end; key += KEYS)
      for (Block& block : team) {
        const Index from = std::max(key, block.reach.start), to = std::min(key + KEYS, block.reach.start + block.reach.seen);
        if (from < to) work(block, from, to - from);
      }
    for (Block& block : team) finish(block);
  }
}

// Enough for the sheets of either pass.
float* sheet_memory(Shape shape) {
  const Index length = padded(shape.keys), width = padded(shape.width);
  return scratch(4 * length * width + 2 * KEYS * BLOCK + 5 * TEAM * BLOCK * width);
}

}  // namespace

extern "C" void forward(const Call<4>& call, int threads) {
  const Index length = call.shape.length, width = call.shape.width, keys = call.shape.keys;
  Index held = -1;  // the head of keys and values that a thread's sheets have
#pragma omp parallel for num_threads(threads) firstprivate(held)
  for (Index head = 0; head < call.shape.batch * call.shape.heads; ++head) {
    float* memory = sheet_memory(call.shape);
    const Sheet k(memory, keys, width), v(memory, keys, width), scores(memory, KEYS, BLOCK);
    if (held != head / call.shape.group) {
      held = head / call.shape.group;
      k.read(head_of(call, K, held));
      v.read(head_of(call, V, held));
    }
    auto work = [&](ForwardBlock& block, Index start, Index seen) {
      block.score(scores, k, start, seen, call.cap);
      block.softmax.take(scores.data, seen, block.out);
      mix(block.out, scores, v.from(start), seen);
    };
    by_teams<ForwardBlock>(call, head, memory, work, [&](ForwardBlock& block) {
      const Rows outputs = head_of(call, OUT, head).block(block.first);
      block.out.write(outputs, [&](Index i) { return 1 / block.softmax.totals[i]; });
      for (Index i = 0; i < outputs.count; ++i)
        call.log_sums[head * length + block.first + i] = block.softmax.tops[i] + std::log(block.softmax.totals[i]);
    });
  }
}

extern "C" void backward(const Call<8>& call, int threads) {
  const Index width = call.shape.width, group = call.shape.group, keys = call.shape.keys;
#pragma omp parallel for num_threads(threads)
  for (Index shared = 0; shared < call.shape.batch * call.shape.heads / group; ++shared) {
    float* memory = sheet_memory(call.shape);
    const Sheet k(memory, keys, width), v(memory, keys, width), d_k(memory, keys, width), d_v(memory, keys, width);
    const Sheet weights(memory, KEYS, BLOCK), d_scores(memory, KEYS, BLOCK);
    k.read(head_of(call, K, shared));
    v.read(head_of(call, V, shared));
    d_k.clear();
    d_v.clear();
    auto work = [&](BackwardBlock& block, Index start, Index seen) {
      block.score(weights, k, start, seen, call.cap);
      against_block(d_scores, v.from(start), seen, block.turned_d_out);
      if (call.cap) pull_back<true>(weights, d_scores, seen, block.log_sums, block.means, call.cap);
      else pull_back<false>(weights, d_scores, seen, block.log_sums, block.means, 0);
      mix(block.d_q, d_scores, k.from(start), seen);
      spread(d_v.from(start), weights, block.d_out, seen);
      spread(d_k.from(start), d_scores, block.q, seen);
    };
    for (Index head = shared * group; head < (shared + 1) * group; ++head)
      by_teams<BackwardBlock>(call, head, memory, work, [&](BackwardBlock& block) {
        block.d_q.write(head_of(call, D_Q, head).block(block.first), [&](Index) { return call.scale; });
      });
    d_k.write(head_of(call, D_K, shared), [](Index) { return 1; });
    d_v.write(head_of(call, D_V, shared), [](Index) { return 1; });
  }
}
