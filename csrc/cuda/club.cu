// CLUB: (1 / n^2) sum_ij [log q_i(t_i) - log q_i(t_j)], from per-feature moments in one pass each way.
//
// There is a form for each of: t alone (a variance), t and mu (a covariance), and a given log-variance.
// rows.h and moments.h split the work.
#include "cuda/moments.h"

namespace cib::cuda {
namespace {

template <class Real>
struct VarianceForward : ForwardForm<Real, 1, 1, 1, 2> {
  Tensor stats;

  CIB_DEVICE Array<Real, 2> terms(int, Array<Real, 1> x, Array<Real, 1> shift, Array<Real, 1>) const {
    return Variance<Real>::terms(x[0] - shift[0]);
  }

  CIB_DEVICE Real finish(int64_t group, int64_t d, const Array<Moments<Real, 1, 2>, 1>& m) const {
    Stats<Real>(stats, group, d).write(0, m[0].shift[0], m[0].mean[0]);
    return Variance<Real>::value(m[0].mean);
  }
};

template <class Real>
struct VarianceBackward : GroupBackwardForm<Real, 1, 1> {
  struct Column {
    Mean<Real> t;
    Real weight;
  };

  CIB_DEVICE Column column(int, int64_t group, int64_t d) const {
    return {Stats<Real>(this->stats, group, d).mean(0), 2 * this->weight(0, group)};
  }

  CIB_DEVICE Array<Real, 1> gradients(const Column& c, Array<Real, 1> x) const {
    return {{c.weight * c.t.centre(x[0])}};
  }
};

template <class Real>
struct CovarianceForward : ForwardForm<Real, 1, 2, 2, 3> {
  Tensor stats;

  CIB_DEVICE Array<Real, 3> terms(int, Array<Real, 2> x, Array<Real, 2> shift, Array<Real, 2>) const {
    return Covariance<Real>::terms(x[0] - shift[0], x[1] - shift[1]);
  }

  CIB_DEVICE Real finish(int64_t group, int64_t d, const Array<Moments<Real, 2, 3>, 1>& m) const {
    Stats<Real>(stats, group, d).write(0, m[0].shift[0], m[0].mean[0], m[0].shift[1], m[0].mean[1]);
    return Covariance<Real>::value(m[0].mean);
  }
};

template <class Real>
struct CovarianceBackward : GroupBackwardForm<Real, 1, 2> {
  struct Column {
    Mean<Real> t, mu;
    Real weight;
  };

  CIB_DEVICE Column column(int, int64_t group, int64_t d) const {
    const Stats<Real> stats(this->stats, group, d);
    return {stats.mean(0), stats.mean(2), this->weight(0, group)};
  }

  CIB_DEVICE Array<Real, 2> gradients(const Column& c, Array<Real, 2> x) const {
    return {{c.weight * c.mu.centre(x[1]), c.weight * c.t.centre(x[0])}};
  }
};

template <class Real>
struct LogvarForward : ForwardForm<Real, 1, 3, 1, 5> {
  Tensor stats;

  CIB_DEVICE Array<Real, 5> terms(int, Array<Real, 3> x, Array<Real, 1> shift, Array<Real, 1>) const {
    return Club<Real>::terms(x[0] - shift[0], x[1] - shift[0], exp(-x[2]));
  }

  CIB_DEVICE Real finish(int64_t group, int64_t d, const Array<Moments<Real, 1, 5>, 1>& m) const {
    const auto club = Club<Real>::from(m[0].shift[0], m[0].mean);
    Stats<Real>(stats, group, d).write(0, club.t.shift, club.t.remainder, club.variance, club.mean_w, club.mean_we);
    return club.value(m[0].mean);
  }
};

template <class Real>
struct LogvarBackward : GroupBackwardForm<Real, 1, 3> {
  bool mu_is_t;

  struct Column {
    Club<Real> club;
    Real weight;
  };

  CIB_DEVICE Column column(int, int64_t group, int64_t d) const {
    const Stats<Real> stats(this->stats, group, d);
    return {{stats.mean(0), stats[2], stats[3], stats[4]}, this->weight(0, group)};
  }

  CIB_DEVICE Array<Real, 3> gradients(const Column& c, Array<Real, 3> x) const {
    const Array<Real, 3> g = c.club.gradients(x[0], x[1], exp(-x[2]));
    return {{c.weight * (mu_is_t ? g[0] + g[1] : g[0]), c.weight * g[1], c.weight * g[2]}};
  }
};

// A form takes as many of (t, mu, logvar) as it has inputs.
template <int Inputs, class Args>
Side<Inputs> club_side(const Args& a) {
  const Tensor inputs[] = {a.t, a.mu.present() ? a.mu : a.t, a.logvar};
  Side<Inputs> side;
  std::copy_n(inputs, Inputs, side.input);
  side.mask = a.mask;
  return side;
}

template <class Form>
void run_club(const Launcher& launcher, const ClubForward& a, Form form) {
  form.side[0] = club_side<Form::kInputs>(a);
  form.stats = a.stats;
  Totals totals = find_moments(launcher, form);
  totals.fewest_with_gradient = 2;  // one row's bound is the constant 0, which rounding would not give
  write_totals(launcher, totals, a.mean, a.value, a.scale);
}

template <class Form>
void run_club(const Launcher& launcher, const ClubBackward& a, Form form) {
  const Tensor gradients[] = {a.grad_t, a.grad_mu, a.grad_logvar};
  form.side[0] = club_side<Form::kInputs>(a);
  std::copy_n(gradients, Form::kInputs, form.gradient[0]);
  form.grad = a.grad_value;
  form.scale = a.scale;
  form.stats = a.stats;
  write_row_gradients(launcher, form);
}

}  // namespace

void club_forward(const ClubForward& a, const Context& context) {
  const Launcher launcher(context);
  with_real(a.t, [&](auto zero) {
    using Real = decltype(zero);
    if (a.logvar.present()) return run_club(launcher, a, LogvarForward<Real>{});
    if (a.mu.present()) return run_club(launcher, a, CovarianceForward<Real>{});
    run_club(launcher, a, VarianceForward<Real>{});
  });
}

void club_backward(const ClubBackward& a, const Context& context) {
  const Launcher launcher(context);
  with_real(a.t, [&](auto zero) {
    using Real = decltype(zero);
    if (a.logvar.present()) return run_club(launcher, a, LogvarBackward<Real>{{}, !a.mu.present()});
    if (a.mu.present()) return run_club(launcher, a, CovarianceBackward<Real>{});
    run_club(launcher, a, VarianceBackward<Real>{});
  });
}

}  // namespace cib::cuda
