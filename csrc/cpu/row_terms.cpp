// What every bound needs of each row of given scores: its true pair's score, and a sum over its other real columns.
// A task takes one row. Forward, it caps the row into scratch, with minus infinity in the columns that do not count.
#include <cmath>

#include "common/row_bound.h"
#include "cpu/parallel.h"
#include "cpu/tensor.h"

namespace cib::CIB_ISA {
namespace {

// 1 for each real column, and 0 for the others and up to a whole vector.
template <class T>
std::vector<T> real_columns(const Tensor& scores, const Tensor& mask) {
  std::vector<T> real(round_up(scores.width, kLanes<T>));
  for (int64_t j = 0; j < scores.width; ++j) real[j] = is_real(mask, 0, j);
  return real;
}

template <class T>
void forward(const RowTermsForward& args, const Context& context) {
  using V = Vec<T>;
  const std::vector<T> real = real_columns<T>(args.scores, args.mask);
  const int64_t rows = args.scores.rows, padded = real.size();
  const Matrix<T> scores(args.scores);
  const Scratch<T> scratch(padded, context.threads);
  const T cap = T(args.cap);
  parallel_for(context, rows, double(rows) * padded, [&](int64_t i, int thread) {
    const int64_t own = args.first + i;
    T *const row = scratch.get(thread), matched = 0, others = 0;
    if (real[own]) {
      for_vectors<T>(0, args.scores.width, [&](int64_t j, auto lanes) CIB_LAMBDA {
        const V score = scores.reload(i, j, lanes);
        write(row + j, read<V>(&real[j]) == 0 ? splat(-kInfinity<T>) : cap ? cap * Tanh<V>(score / cap).value : score);
      });
      matched = std::exchange(row[own], -kInfinity<T>);
      V tops = splat(-kInfinity<T>);
      for (int64_t j = 0; j < padded; j += kLanes<T>) tops = larger(read<V>(row + j), tops);
      const T top = std::isfinite(max_lane(tops)) ? max_lane(tops) : 0;
      Doubles sum{};
      for (int64_t j = 0; j < padded; j += kLanes<T>) {
        const V score = read<V>(row + j);
        sum += widen(args.softplus ? softplus(score) : exponential(score - top));
      }
      others = T(args.softplus ? sum_lanes(sum) : top + std::log(sum_lanes(sum)));
    }
    elements<T>(args.matched)[i] = matched;
    elements<T>(args.others)[i] = elements<T>(args.sums)[i] = others;
  });
}

template <class T>
void backward(const RowTermsBackward& args, const Context& context) {
  using V = Vec<T>;
  const std::vector<T> real = real_columns<T>(args.scores, args.mask);
  const int64_t rows = args.scores.rows, width = args.scores.width;
  const Matrix<T> scores(args.scores);
  const T cap = T(args.cap);
  parallel_for(context, rows, double(rows) * width, [&](int64_t i, int) {
    const int64_t own = args.first + i;
    T* const to = elements<T>(args.grad_scores) + i * width;
    if (!real[own]) return void(std::fill_n(to, width, T(0)));
    const T grad = element<T>(args.grad_others, i), sum = element<T>(args.sums, i);
    const T offset = sum == -kInfinity<T> ? 0 : sum;
    for_vectors<T>(0, width, [&](int64_t j, auto lanes) CIB_LAMBDA {
      V score = scores.reload(i, j, lanes), chain = splat(T(1));
      if (cap) {
        const Tanh<V> squashed(score / cap);
        score = cap * squashed.value, chain = squashed.slope;
      }
      const V slope = grad * chain * (args.softplus ? sigmoid(score) : exponential(score - offset));
      write(to + j, read<V>(&real[j]) == 0 ? V{} : slope, lanes, sizeof(T));
      if (own >= j && own < j + kLanes<T>) to[own] = element<T>(args.grad_matched, i) * chain[own - j];
    });
  });
}

}  // namespace

void row_terms_forward(const RowTermsForward& args, const Context& context) {
  with_real_type(args.scores, [&](auto zero) { forward<decltype(zero)>(args, context); });
}

void row_terms_backward(const RowTermsBackward& args, const Context& context) {
  with_real_type(args.scores, [&](auto zero) { backward<decltype(zero)>(args, context); });
}

void row_bound(const RowBound& args, const Context&) {
  Alone team;
  with_real_type(args.matched, [&](auto zero) { join_row_terms<decltype(zero)>(args, team); });
}

}  // namespace cib::CIB_ISA
