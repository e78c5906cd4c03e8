// A critic that fits itself (common/fitting.h). The real rows are first gathered, so that no later step sees a mask.
// In a Product, a task takes a block of rows through a strip of features, in register tiles.
#include "common/fitting.h"

#include "cpu/parallel.h"
#include "cpu/tensor.h"

namespace cib::CIB_ISA {
namespace {

constexpr int kDown = 4, kAcross = kVectorBytes == 64 ? 4 : 2;  // rows and vectors of a tile
constexpr int64_t kStrip = kAcross * kLanes<float>, kRowsOfATask = 8 * kDown;

// Rows of floats whose pitch is an odd number of cache lines, so that a column spreads over the cache's sets.
class Buffer {
 public:
  Buffer(int64_t rows, int64_t width)
      : rows_(rows), width_(width), pitch_((ceil_div(width, 16) | 1) * 16), memory_(rows * pitch_) {}

  float* operator[](int64_t row) const { return memory_.get() + row * pitch_; }
  int64_t pitch() const { return pitch_; }
  operator Tensor() const { return {memory_.get(), DType::F32, 1, rows_, width_, 0, pitch_, 1}; }

 private:
  int64_t rows_, width_, pitch_;
  Scratch<float> memory_;
};

Buffer gathered(const Tensor& x, Rows rows) {
  Buffer buffer(rows.count, x.width);
  for (int64_t i = 0; i < rows.count; ++i) std::copy_n(elements<float>(x) + rows[i] * x.width, x.width, buffer[i]);
  return buffer;
}

template <int Down, int Across, class Lanes>
CIB_INLINE void write_tile(const Product& p, int64_t row, int64_t f, Lanes lanes) {
  Floats sums[Down][Across] = {};
  const float *left = p.left + row * p.left_row, *right = p.right + f;
  for (int64_t k = 0; k < p.depth; ++k, left += p.left_step, right += p.right_row) {
    Floats x[Across];
    CIB_UNROLL
    for (int c = 0; c < Across; ++c) x[c] = read<Floats>(right + c * kLanes<float>, lanes, sizeof(float));
    CIB_UNROLL
    for (int n = 0; n < Down * Across; ++n)
      sums[n / Across][n % Across] += left[n / Across * p.left_row] * x[n % Across];
  }
  CIB_UNROLL
  for (int n = 0; n < Down * Across; ++n) {
    const int r = n / Across, c = n % Across;
    write(p.out + (row + r) * p.width + f + c * kLanes<float>, sums[r][c], lanes, sizeof(float));
  }
}

template <int Down>
void write_strip(const Product& p, int64_t row, int64_t first) {
  if (first + kStrip <= p.width) return write_tile<Down, kAcross>(p, row, first, Whole{});
  for_vectors<float>(first, p.width, [&](int64_t f, auto lanes) CIB_LAMBDA { write_tile<Down, 1>(p, row, f, lanes); });
}

void write_products(const Context& context, const std::vector<Product>& products) {
  std::vector<int64_t> ends;
  double work = 0;
  for (const Product& p : products) {
    ends.push_back((ends.empty() ? 0 : ends.back()) + ceil_div(p.width, kStrip) * ceil_div(p.rows, kRowsOfATask));
    work += double(p.rows) * p.width * (1 + p.depth / 8);
  }
  parallel_for(context, ends.back(), work, [&](int64_t task, int) {
    const size_t which = std::upper_bound(ends.begin(), ends.end(), task) - ends.begin();
    const Product& p = products[which];
    const int64_t own = task - (which ? ends[which - 1] : 0), strips = ceil_div(p.width, kStrip);
    const int64_t first = own % strips * kStrip, end = std::min(p.rows, (own / strips + 1) * kRowsOfATask);
    int64_t row = own / strips * kRowsOfATask;
    for (; row + kDown <= end; row += kDown) write_strip<kDown>(p, row, first);
    for (; row < end; ++row) write_strip<1>(p, row, first);
  });
}

// From the gradient of the real folded rows, that of all the means.
void unfold(const float* folded, int64_t width, Rows rows, const Tensor& gradient) {
  const int64_t whole = gradient.width, longer = whole % width;
  const float of_longer = fold_factor(0, width, whole), of_others = fold_factor(longer, width, whole);
  clear_other_rows(Matrix<float>(gradient), rows, gradient.rows);
  for (int64_t i = 0; i < rows.count; ++i, folded += width) {
    for (int64_t first = 0; first < whole; first += width) {
      float* const __restrict to = elements<float>(gradient) + rows[i] * whole + first;
      for (int64_t f = 0; f < std::min(width, whole - first); ++f)
        to[f] = folded[f] * (f < longer ? of_longer : of_others);
    }
  }
}

CIB_INLINE Floats root(Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__SSE2__)
  return _mm_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes<float>; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
#endif
}

}  // namespace

void critic_gradient(const CriticGradient& args, const Context& context) {
  const RealRows real(args.rows_l, args.mask);
  Rows of_l = real.compared(0);
  const Rows of_v = of_l.slice(0, std::lower_bound(of_l.begin(), of_l.end(), args.rows_v.rows) - of_l.begin());
  if (of_v.count == 0) of_l = of_v;
  const int64_t n = of_v.count, m = of_l.count, hidden = args.weight_v.rows;
  const int64_t width_v = args.rows_v.width, width_l = args.rows_l.width;
  const GradientLayout at(args);
  float* const gradients = elements<float>(args.gradients);
  const auto on = [](const float* data, int64_t rows, int64_t width) {
    return tensor_on(data, DType::F32, rows, width);
  };

  const Buffer x_v = gathered(args.rows_v, of_v), x_l = gathered(args.rows_l, of_l);
  const Scratch<float> a(m * hidden, 4), stats(3 * (n + 1)), scores(n * m), folded(n * std::max(width_v, width_l), 2);
  float *const b = a.get(1), *const grad_a = a.get(2), *const grad_b = a.get(3);
  linear_forward({x_v, args.weight_v, on(a.get(), n, hidden)}, context);
  linear_forward({x_l, args.weight_l, on(b, m, hidden)}, context);
  for (int64_t i = 0; i < n; ++i)
    for (int64_t h = 0; h < hidden; ++h) a.get()[i * hidden + h] += elements<float>(args.bias_v)[h];

  BoundForward forward{};
  forward.a = on(a.get(), n, hidden), forward.b = on(b, m, hidden), forward.weight = args.weight;
  forward.bias = args.bias, forward.stats = on(stats.get(), 3, n + 1), forward.scores = on(scores.get(), n, m);
  forward.value = args.value, forward.bound = args.bound, forward.cap = args.cap;
  bound_forward(forward, context);
  const float one = 1;
  BoundBackward backward{};
  backward.a = forward.a, backward.b = forward.b, backward.weight = args.weight, backward.bias = args.bias;
  backward.stats = forward.stats, backward.scores = forward.scores, backward.bound = args.bound,
  backward.cap = args.cap;
  backward.grad_value = on(&one, 1, 1), backward.grad_a = on(grad_a, n, hidden),
  backward.grad_b = on(grad_b, m, hidden);
  backward.grad_weight = on(gradients + at.weight, 1, hidden), backward.grad_bias = on(gradients + at.bias, 1, 1);
  bound_backward(backward, context);

  const auto of_rows = [&](const float* grad, const Tensor& weight, const Tensor& wanted, float* out) {
    return Product{grad,         elements<float>(weight),  out,    hidden,      1,
                   weight.width, wanted.present() ? n : 0, hidden, weight.width};
  };
  write_products(context, {{grad_b, x_l[0], gradients + at.weight_l, 1, hidden, x_l.pitch(), hidden, m, width_l},
                           {grad_a, x_v[0], gradients + at.weight_v, 1, hidden, x_v.pitch(), hidden, n, width_v},
                           {&one, grad_a, gradients + at.bias_v, 0, 0, hidden, 1, n, hidden},
                           of_rows(grad_a, args.weight_v, args.grad_mean_v, folded.get(0)),
                           of_rows(grad_b, args.weight_l, args.grad_mean_l, folded.get(1))});
  if (args.grad_mean_v.present()) unfold(folded.get(0), width_v, of_v, args.grad_mean_v);
  if (args.grad_mean_l.present()) unfold(folded.get(1), width_l, of_v, args.grad_mean_l);
  at.write_ending(args, n > 0);
}

void critic_update(const CriticUpdate& args, const Context& context) {
  constexpr int64_t kEach = 8192;
  const GradientLayout at(args);
  const bool taken = elements<float>(args.gradients)[at.taken] > 0;
  const Adam adam(float(args.lr), float(*elements<int64_t>(args.step)));
  const auto weights = fitted_weights(args);
  *elements<int64_t>(args.step) += taken;
  parallel_for(context, ceil_div(at.taken, kEach), double(at.taken), [&](int64_t task, int) {
    for (int which = 0; which < kFittedWeights; ++which) {
      const Fitted part = weights[which];
      const int64_t first = task * kEach - (part.gradient - elements<float>(args.gradients));
      const int64_t begin = std::max<int64_t>(first, 0), end = std::min(first + kEach, part.count);
      for_vectors<float>(begin, end, [&](int64_t i, auto lanes) CIB_LAMBDA {
        const auto load = [&](const float* from) { return read<Floats>(from + i, lanes, sizeof(float)); };
        const auto store = [&](float* to, Floats x) { write(to + i, x, lanes, sizeof(float)); };
        Floats weight = load(part.weight), gradient = load(part.gradient), mean = load(part.mean),
               square = load(part.square);
        store(part.gradient, weight);
        if (!taken) return;
        store(part.weight, weight + adam.step(gradient, mean, square, [](Floats x) { return root(x); }));
        store(part.mean, mean), store(part.square, square);
      });
    }
  });
}

}  // namespace cib::CIB_ISA
