// Leave-one-out: mean_i [L_ii - logsumexp_{j != i} L_ij] + log(n - 1), with L_ij = log q_j(t_i) by direct differences.
//
// Forward, pair_sums.h writes a panel of L in float64, and a warp reduces each of its rows to the softmax P over the
// other rows. Backward, the slope of L is I - P, and sweep.h sums it along rows for t and along columns for mu and
// logvar. If P was not kept, the rows and the columns that a panel of gradients needs are computed again.
#include "cuda/pair_sums.h"
#include "cuda/sweep.h"
#include "cuda/totals.h"

namespace cib::cuda {
namespace {

// Writes a contiguous [groups, rows, columns] panel: of P if `logsumexp` is known, else of L.
template <class R>
struct LogDensities : PairForm {
  using Real = R;
  using Total = double;
  static constexpr bool kLogvar = true;
  void* panel;
  const double* logsumexp;

  static CIB_DEVICE R add(R sum, R t, R mu, R w) { return fma((t - mu) * w, t - mu, sum); }

  CIB_DEVICE void write(int64_t group, int64_t i, int64_t j, double sum) const {
    const int64_t at = ((group - groups.first) * rows.count + i - rows.first) * columns.count + j - columns.first;
    if (logsumexp) {
      static_cast<R*>(panel)[at] = exp(static_cast<R>(-sum / 2 - logsumexp[group * x.rows + i]));
    } else {
      static_cast<double*>(panel)[at] = -sum / 2;
    }
  }
};

template <class Real, class Args>
void write_log_densities(const Launcher& launcher, const Args& a, Span groups, Span rows, Span columns, void* panel,
                         const double* logsumexp) {
  const PairForm pairs{a.t, a.mu.present() ? a.mu : a.t, a.logvar, a.mask, groups, rows, columns};
  write_pair_sums(launcher, LogDensities<Real>{pairs, panel, logsumexp});
}

// Cuts the [G, N, N] matrix into runs of whole groups, or into runs of one group's rows.
struct Panels {
  int64_t all_groups, all_rows, groups, rows;

  Panels(const Tensor& t, int64_t entry_bytes) : all_groups(t.groups), all_rows(t.rows) {
    rows = panel_rows(all_rows, all_rows, entry_bytes);
    const int64_t fit = CIB_PANEL_BYTES / (all_rows * all_rows * entry_bytes);
    groups = std::clamp<int64_t>(fit, 1, all_groups);
  }

  int64_t entries() const { return groups * rows * all_rows; }

  template <class F>
  void each(F f) const {
    for (int64_t g = 0; g < all_groups; g += groups) {
      for (int64_t i = 0; i < all_rows; i += rows) {
        f(Span{g, std::min(groups, all_groups - g)}, Span{i, std::min(rows, all_rows - i)});
      }
    }
  }
};

constexpr int kSoftmaxWarps = 4;

template <class Real>
__global__ void __launch_bounds__(kSoftmaxWarps* kWarp)
    softmax_rows(const __grid_constant__ L1OutForward a, const double* panel, Span groups, Span rows, Totals totals) {
  const int64_t n = a.t.rows, row = int64_t{blockIdx.x} * kSoftmaxWarps + warp_index();
  if (row >= groups.count * rows.count) return;
  const int64_t group = groups.first + row / rows.count, i = rows.first + row % rows.count;
  const double* logits = panel + row * n;
  const bool real = is_real(a.mask, group, i);

  double top = -INFINITY, sum = 0;
  int64_t others = 0;
  walk_row(logits, n, a.mask, group, i, [&](int64_t, double x, bool other) {
    if (other) top = fmax(top, x);
    others += other;
  });
  top = warp_max(top);
  others = warp_sum(others);
  const bool counts = real && others > 0;
  walk_row(logits, n, a.mask, group, i, [&](int64_t, double x, bool other) {
    if (other) sum += exp(static_cast<Real>(x - top));
  });
  sum = warp_sum(sum);
  const double logsumexp = counts ? top + log(sum) : 0;
  if (a.weights.present()) {
    Real* weights = elements<Real>(a.weights) + (group * n + i) * n;
    walk_row(logits, n, a.mask, group, i, [&](int64_t j, double x, bool other) {
      weights[j] = counts && other ? exp(static_cast<Real>(x - logsumexp)) : 0;
    });
  }
  if (lane_index() != 0) return;
  const double negatives = static_cast<double>(others);
  elements<double>(a.stats)[group * n + i] = logsumexp;
  totals.shares[group * n + i] = counts ? (logits[i] - logsumexp + log(negatives)) / (negatives + 1) : 0;
  if (i == 0) totals.counts[group] = others + real > 1 ? others + real : 0;
}

// A group of no rows has no warp to say so.
__global__ void count_nothing(int64_t* counts, int64_t groups) {
  const int64_t group = int64_t{blockIdx.x} * kWarp + thread_index();
  if (group < groups) counts[group] = 0;
}

template <class Real>
void run_l1out(const Launcher& launcher, const L1OutForward& a) {
  const int64_t all_groups = a.t.groups, n = a.t.rows;
  Totals totals{nullptr, nullptr, all_groups, n, 1};
  if (all_groups == 0 || n == 0) {
    std::tie(totals.counts) = launcher.scratch<int64_t>(all_groups);
    launcher.launch(count_nothing, {ceil_div(all_groups, kWarp), kWarp}, totals.counts, all_groups);
  } else {
    const Panels panels(a.t, sizeof(double));
    double* panel;
    std::tie(totals.shares, totals.counts, panel) =
        launcher.scratch<double, int64_t, double>(all_groups * n, all_groups, panels.entries());
    panels.each([&](Span groups, Span rows) {
      write_log_densities<Real>(launcher, a, groups, rows, {0, n}, panel, nullptr);
      const Grid grid{ceil_div(groups.count * rows.count, kSoftmaxWarps), kSoftmaxWarps * kWarp};
      launcher.launch(softmax_rows<Real>, grid, a, static_cast<const double*>(panel), groups, rows, totals);
    });
  }
  write_totals(launcher, totals, a.mean, a.value, a.scale);
}

// Rows `rows` of P, and the same columns, for the first of `groups`. Each further group's follow at `group_pitch`.
template <class Real>
struct Softmax {
  Span groups, rows;
  Panel<Real> along_rows, along_columns;
  int64_t group_pitch, tiles;
};

template <class Real, class Shape>
__global__ void __launch_bounds__(kSweepThreads, 1)
    l1out_gradients(const __grid_constant__ L1OutBackward a, const __grid_constant__ Softmax<Real> p) {
  using S = Sweep<Real, Shape, 2>;
  using P = typename S::P;
  constexpr int kOwn = Shape::kOwn;
  BlockIndex index;
  const int64_t tile = index.next(p.tiles);
  const int64_t first = p.rows.first + index.next(ceil_div(p.rows.count, Shape::kRows)) * Shape::kRows;
  const int64_t group = p.groups.first + index.last();
  const Real scale = elements<Real>(a.scale)[group];
  const Real weight = scale * elements<Real>(a.grad_value)[group * a.grad_value.step];
  const S sweep(a.mask, group, scale != 0, first, p.rows.first + p.rows.count, tile);
  const bool mu_is_t = !a.mu.present();
  const Tensor& mu = mu_is_t ? a.t : a.mu;
  const auto slope = [&](Real softmax, int64_t own, int64_t other) {
    return own == other ? weight : -weight * softmax;
  };
  const auto of_group = [&](Panel<Real> panel) {
    panel.data += index.last() * p.group_pitch;
    return panel;
  };

  typename S::Own grad_mu{};
  if (a.grad_mu.present() || a.grad_logvar.present() || (mu_is_t && a.grad_t.present())) {
    const auto own = sweep.load_own(mu);
    typename S::Slopes slope_sum{};
    const auto step = [&](Array<P, 2 * kOwn>& sums, const typename S::Slopes& slopes, const P t, const P&) {
#pragma unroll
      for (int r = 0; r < kOwn; ++r) {
        slope_sum[r] += slopes[r];
#pragma unroll
        for (int e = 0; e < P::kWidth; ++e) {
          const Real gap = t[e] - own[r][e], term = slopes[r] * gap;
          sums[r][e] += term;
          sums[kOwn + r][e] += term * gap;
        }
      }
    };
    auto sums = sweep.template run<2 * kOwn>(of_group(p.along_columns), a.t, nullptr, slope, step);
    const auto logvar = sweep.load_own(a.logvar);
#pragma unroll
    for (int r = 0; r < kOwn; ++r) {
#pragma unroll
      for (int e = 0; e < P::kWidth; ++e) {
        const Real w = exp(-logvar[r][e]);
        sums[r][e] *= w;
        sums[kOwn + r][e] = (w * sums[kOwn + r][e] - slope_sum[r]) / 2;
      }
    }
    grad_mu = sweep.template join<kOwn>(sums);
    sweep.store_own(a.grad_mu, grad_mu);
    if (a.grad_logvar.present()) sweep.store_own(a.grad_logvar, sweep.template join<kOwn>(sums, kOwn));
  }

  if (a.grad_t.present()) {
    const auto own = sweep.load_own(a.t);
    const auto step = [&](typename S::Own& sums, const typename S::Slopes& slopes, const P centre, const P w) {
#pragma unroll
      for (int r = 0; r < kOwn; ++r) {
#pragma unroll
        for (int e = 0; e < P::kWidth; ++e) sums[r][e] += slopes[r] * (w[e] * (centre[e] - own[r][e]));
      }
    };
    auto grad_t =
        sweep.template join<kOwn>(sweep.template run<kOwn, true>(of_group(p.along_rows), mu, &a.logvar, slope, step));
    if (mu_is_t) {
#pragma unroll
      for (int r = 0; r < kOwn; ++r) grad_t[r] += grad_mu[r];
    }
    sweep.store_own(a.grad_t, grad_t);
  }
}

template <class Real>
void run_l1out(const Launcher& launcher, const L1OutBackward& a) {
  const int64_t all_groups = a.t.groups, n = a.t.rows, tiles = sweep_tiles<Real>(a.t.width);
  if (all_groups == 0 || n == 0) return;
  const auto write_gradients = [&](Span groups, Span rows, const Real* along_rows, const Real* along_columns) {
    const Softmax<Real> p{
        groups,         rows, {along_rows, n, rows.first, false}, {along_columns, rows.count, rows.first, true},
        rows.count * n, tiles};
    with_sweep_shape<Real>(launcher, rows.count, groups.count * tiles, [&](auto shape) {
      using Shape = decltype(shape);
      const int64_t blocks = groups.count * tiles * ceil_div(rows.count, Shape::kRows);
      launcher.launch(l1out_gradients<Real, Shape>, {blocks, kSweepThreads, sizeof(SweepMemory<Real, Shape, 2>)}, a, p);
    });
  };
  if (a.weights.present()) {
    return write_gradients({0, all_groups}, {0, n}, elements<Real>(a.weights), elements<Real>(a.weights));
  }
  const Panels panels(a.t, sizeof(Real));
  const bool whole = panels.rows == n;
  Real *along_rows, *along_columns;
  std::tie(along_rows, along_columns) = launcher.scratch<Real, Real>(panels.entries(), whole ? 0 : panels.entries());
  panels.each([&](Span groups, Span rows) {
    const double* logsumexp = elements<double>(a.stats);
    write_log_densities<Real>(launcher, a, groups, rows, {0, n}, along_rows, logsumexp);
    if (!whole) write_log_densities<Real>(launcher, a, groups, {0, n}, rows, along_columns, logsumexp);
    write_gradients(groups, rows, along_rows, whole ? along_rows : along_columns);
  });
}

}  // namespace

void l1out_forward(const L1OutForward& a, const Context& context) {
  const Launcher launcher(context);
  with_real(a.t, [&](auto zero) { run_l1out<decltype(zero)>(launcher, a); });
}

void l1out_backward(const L1OutBackward& a, const Context& context) {
  const Launcher launcher(context);
  with_real(a.t, [&](auto zero) { run_l1out<decltype(zero)>(launcher, a); });
}

}  // namespace cib::cuda
