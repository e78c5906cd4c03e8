// The last step of a bound on given scores: the formulas of cibext/_bounds.py and their derivatives, in float64.
// One team takes all rows.
#pragma once

#include <math.h>

#include "common/kernels.h"

namespace cib {

CIB_INLINE double log_sigmoid(double x) { return (x > 0 ? 0 : x) - log1p(exp(-fabs(x))); }

template <class Real, class Team>
CIB_INLINE void join_row_terms(const RowBound& a, Team& team) {
  const int64_t rows = a.matched.width;
  const auto each_below = [&](int64_t end, auto f) {
    for (int64_t i = team.index(); i < end; i += team.size()) f(i);
  };
  const auto sum_over_real = [&](int64_t end, auto term) {
    double sum = 0;
    each_below(end, [&](int64_t i) { sum += is_real(a.mask, 0, i) ? term(i) : 0; });
    return team.sum(sum);
  };
  const auto one = [](int64_t) { return 1.0; };
  const double negatives = sum_over_real(a.columns, one) - 1, count = sum_over_real(rows, one);
  const auto others_of = [&](int64_t i) { return double{element<Real>(a.others, i)}; };
  const auto grad_of = [&](int64_t i) { return element<Real>(a.grad_value, i) / (a.mean ? count : 1); };

  double log_total = 0, all_grads = 0;  // MINE's rows share one sum
  if (a.bound == Bound::Mine) {
    double top = -INFINITY;
    each_below(rows, [&](int64_t i) { top = is_real(a.mask, 0, i) ? fmax(top, others_of(i)) : top; });
    top = team.max(top);
    top = isfinite(top) ? top : 0;
    log_total = top + log(sum_over_real(rows, [&](int64_t i) { return exp(others_of(i) - top); }));
    all_grads = sum_over_real(rows, grad_of);
  }

  double total = 0;
  each_below(rows, [&](int64_t i) {
    const double matched = element<Real>(a.matched, i), others = others_of(i), grad = grad_of(i);
    double share = 0, of_matched = grad, of_others = 0;
    if (negatives < 1 || !is_real(a.mask, 0, i)) {
      of_matched = 0;
    } else if (a.bound == Bound::Nwj) {
      const double off = exp(others - 1) / negatives;
      share = matched - off, of_others = -grad * off;
    } else if (a.bound == Bound::InfoNce) {
      share = log_sigmoid(matched - others) + log1p(negatives);
      of_matched = grad / (1 + exp(matched - others)), of_others = -of_matched;
    } else if (a.bound == Bound::Mine) {
      share = matched - log_total + log(count * negatives);
      of_others = others == -INFINITY ? 0 : -all_grads * exp(others - log_total);
    } else {
      share = log(4.0) + log_sigmoid(matched) - others / negatives;
      of_matched = grad / (1 + exp(matched)), of_others = -grad / negatives;
    }
    total += share;
    if (a.value.present() && !a.mean) elements<Real>(a.value)[i] = static_cast<Real>(share);
    if (a.grad_matched.present()) elements<Real>(a.grad_matched)[i] = static_cast<Real>(of_matched);
    if (a.grad_others.present()) elements<Real>(a.grad_others)[i] = static_cast<Real>(of_others);
  });
  if (!a.value.present() || !a.mean) return;
  total = team.sum(total);
  if (team.index() == 0) *elements<Real>(a.value) = static_cast<Real>(total / fmax(count, 1.0));
}

}  // namespace cib
