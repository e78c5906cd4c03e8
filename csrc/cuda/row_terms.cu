// What every bound needs of each row of given scores: its true pair's score, and a sum over its other real columns.
// Forward, a warp takes a row. Backward, a block takes a stretch of one row, and a thread a few of its scores.
// One block joins the rows into a bound (common/row_bound.h).
#include "common/row_bound.h"
#include "cuda/critic.h"
#include "cuda/totals.h"

namespace cib::cuda {
namespace {

constexpr int kTermWarps = 4;
constexpr int kSlopeThreads = 256, kSlopesOfThread = 4;

template <class Real>
__global__ void __launch_bounds__(kTermWarps* kWarp)
    sum_rows(const __grid_constant__ RowTermsForward a, Cap<Real> cap) {
  const int64_t i = int64_t{blockIdx.x} * kTermWarps + warp_index(), own = a.first + i;
  if (i >= a.scores.rows) return;
  Real matched = 0, others = 0;
  if (is_real(a.mask, 0, own)) {
    const Real* scores = elements<Real>(a.scores) + i * a.scores.row_stride;
    const Real offset = a.softplus ? 0 : largest_other(scores, a.scores.width, a.mask, own, cap);
    const double sum = sum_of_others(scores, a.scores.width, a.mask, own, cap, offset, a.softplus);
    matched = cap(scores[own]);
    others = static_cast<Real>(a.softplus ? sum : offset + log(sum));
  }
  if (lane_index() != 0) return;
  elements<Real>(a.matched)[i] = matched;
  elements<Real>(a.others)[i] = elements<Real>(a.sums)[i] = others;
}

template <class Real>
__global__ void __launch_bounds__(kSlopeThreads)
    row_slopes(const __grid_constant__ RowTermsBackward a, Cap<Real> cap, int64_t stretches) {
  BlockIndex index;
  const int64_t first = index.next(stretches) * kSlopeThreads * kSlopesOfThread + thread_index();
  const int64_t i = index.last(), own = a.first + i, width = a.scores.width;
  const bool real = is_real(a.mask, 0, own);
  const Real grad = element<Real>(a.grad_others, i), sum = element<Real>(a.sums, i);
  const Real offset = sum == -INFINITY ? 0 : sum;
  Real entries[kSlopesOfThread];
#pragma unroll
  for (int k = 0; k < kSlopesOfThread; ++k) {
    const int64_t j = first + k * kSlopeThreads;
    entries[k] = j < width ? elements<Real>(a.scores)[i * a.scores.row_stride + j] : 0;
  }
#pragma unroll
  for (int k = 0; k < kSlopesOfThread; ++k) {
    const int64_t j = first + k * kSlopeThreads;
    if (j >= width) return;
    const Real s = cap(entries[k]), e = exp(a.softplus ? -s : s - offset);
    const Real slope = j == own ? element<Real>(a.grad_matched, i) : grad * (a.softplus ? 1 / (1 + e) : e);
    const bool counts = real && is_real(a.mask, 0, j);
    elements<Real>(a.grad_scores)[i * width + j] = counts ? slope * cap.derivative(entries[k]) : 0;
  }
}

template <class Real>
__global__ void __launch_bounds__(kTotalsThreads) bound_of_rows(const __grid_constant__ RowBound a) {
  join_row_terms<Real>(a, shared_memory<Team>());
}

}  // namespace

void row_bound(const RowBound& a, const Context& context) {
  const Launcher launcher(context);
  with_real(a.matched, [&](auto zero) {
    launcher.launch(bound_of_rows<decltype(zero)>, {1, totals_threads(4 * a.columns), sizeof(Team)}, a);
  });
}

void row_terms_forward(const RowTermsForward& a, const Context& context) {
  const Launcher launcher(context);
  with_real(a.scores, [&](auto zero) {
    using Real = decltype(zero);
    launcher.launch(sum_rows<Real>, {ceil_div(a.scores.rows, kTermWarps), kTermWarps * kWarp}, a, Cap<Real>(a.cap));
  });
}

void row_terms_backward(const RowTermsBackward& a, const Context& context) {
  const Launcher launcher(context);
  const int64_t stretches = ceil_div(a.scores.width, kSlopeThreads * kSlopesOfThread);
  with_real(a.scores, [&](auto zero) {
    using Real = decltype(zero);
    launcher.launch(row_slopes<Real>, {a.scores.rows * stretches, kSlopeThreads}, a, Cap<Real>(a.cap), stretches);
  });
}

}  // namespace cib::cuda
