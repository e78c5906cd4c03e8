// The symmetrised divergence averaged over all K x L pairs, from the moments of each side in one pass each way.
//
// At unit variance it is (v_p + v_q + (m_p - m_q)^2) / 2 per feature; PairSide has the general case.
// rows.h and moments.h split the work.
#include "cuda/moments.h"

namespace cib::cuda {
namespace {

template <class Real>
struct UnitPairsForward : ForwardForm<Real, 2, 1, 1, 2> {
  Tensor stats;

  CIB_DEVICE Array<Real, 2> terms(int, Array<Real, 1> x, Array<Real, 1> shift, Array<Real, 1>) const {
    return Variance<Real>::terms(x[0] - shift[0]);
  }

  CIB_DEVICE Real finish(int64_t group, int64_t d, Array<Moments<Real, 1, 2>, 2> m) const {
    if (!m[0].any || !m[1].any) m = {};
    const Mean<Real> p{m[0].shift[0], m[0].mean[0]}, q{m[1].shift[0], m[1].mean[0]};
    Stats<Real>(stats, group, d).write(0, p.shift, p.remainder, q.shift, q.remainder);
    return (Variance<Real>::value(m[0].mean) + Variance<Real>::value(m[1].mean) + p.minus(q) * p.minus(q)) / 2;
  }
};

template <class Real>
struct UnitPairsBackward : GroupBackwardForm<Real, 2, 1> {
  struct Column {
    Mean<Real> other;
    Real weight;
  };

  CIB_DEVICE Column column(int s, int64_t group, int64_t d) const {
    return {Stats<Real>(this->stats, group, d).mean(2 * (1 - s)), this->weight(s, group)};
  }

  CIB_DEVICE Array<Real, 1> gradients(const Column& c, Array<Real, 1> x) const {
    return {{c.weight * c.other.centre(x[0])}};
  }
};

// The statistics are these seven for p, the same for q, and the common shift of the log-variances.
constexpr int kSideStats = 7;

template <class Real>
CIB_DEVICE void write_side(const Stats<Real>& stats, int s, const PairSide<Real>& x) {
  stats.write(s * kSideStats, x.mu.shift, x.mu.remainder, x.variance, x.mean_up1, x.mean_down1, x.mean_w, x.mean_wy);
}

template <class Real>
CIB_DEVICE PairSide<Real> read_side(const Stats<Real>& stats, int s) {
  const int k = s * kSideStats;
  return {stats.mean(k), stats[k + 2], stats[k + 3], stats[k + 4], stats[k + 5], stats[k + 6]};
}

template <class Real>
struct PairsForward : ForwardForm<Real, 2, 2, 2, 8> {
  Tensor stats;

  CIB_DEVICE Array<Real, 8> terms(int s, Array<Real, 2> x, Array<Real, 2> own, Array<Real, 2> other) const {
    const Real z = s == 0 ? own[1] : other[1];
    return PairSide<Real>::terms(x[0] - own[0], x[0] - other[0], exp(-x[1]), growth(x[1] - z));
  }

  CIB_DEVICE Real finish(int64_t group, int64_t d, Array<Moments<Real, 2, 8>, 2> m) const {
    if (!m[0].any || !m[1].any) m = {};
    const auto p = PairSide<Real>::from(m[0].shift[0], m[0].mean), q = PairSide<Real>::from(m[1].shift[0], m[1].mean);
    const Stats<Real> out(stats, group, d);
    write_side(out, 0, p);
    write_side(out, 1, q);
    out[2 * kSideStats] = m[0].shift[1];
    return p.half(m[0].mean, q) + q.half(m[1].mean, p);
  }
};

template <class Real>
struct PairsBackward : GroupBackwardForm<Real, 2, 2, 4> {
  struct Column {
    PairSide<Real> own, other;
    Real z, weight;
  };

  CIB_DEVICE Column column(int s, int64_t group, int64_t d) const {
    const Stats<Real> stats(this->stats, group, d);
    return {read_side(stats, s), read_side(stats, 1 - s), stats[2 * kSideStats], this->weight(s, group)};
  }

  CIB_DEVICE Array<Real, 2> gradients(const Column& c, Array<Real, 2> x) const {
    const Array<Real, 2> g = c.own.gradients(x[0], exp(-x[1]), growth(x[1] - c.z), c.other);
    return {{c.weight * g[0], c.weight * g[1]}};
  }
};

template <class Form, class Args>
Form pairs_form(const Args& a) {
  const Tensor inputs[2][2] = {{a.mu_p, a.logvar_p}, {a.mu_q, a.logvar_q}};
  Form form{};
  for (int s = 0; s < 2; ++s) {
    std::copy_n(inputs[s], Form::kInputs, form.side[s].input);
    form.side[s].mask = s == 0 ? a.mask_p : a.mask_q;
  }
  form.stats = a.stats;
  return form;
}

template <class Form>
void run_pairs(const Launcher& launcher, const SklPairsForward& a) {
  write_totals(launcher, find_moments(launcher, pairs_form<Form>(a)), a.mean, a.value, a.scale);
}

template <class Form>
void run_pairs(const Launcher& launcher, const SklPairsBackward& a) {
  const Tensor gradients[2][2] = {{a.grad_mu_p, a.grad_logvar_p}, {a.grad_mu_q, a.grad_logvar_q}};
  Form form = pairs_form<Form>(a);
  for (int s = 0; s < 2; ++s) std::copy_n(gradients[s], Form::kInputs, form.gradient[s]);
  form.grad = a.grad_value;
  form.scale = a.scale;
  write_row_gradients(launcher, form);
}

template <template <class> class General, template <class> class Unit, class Args>
void choose_pairs(const Args& a, const Context& context) {
  const Launcher launcher(context);
  with_real(a.mu_p, [&](auto zero) {
    using Real = decltype(zero);
    if (a.logvar_p.present() || a.logvar_q.present()) return run_pairs<General<Real>>(launcher, a);
    run_pairs<Unit<Real>>(launcher, a);
  });
}

}  // namespace

void skl_pairs_forward(const SklPairsForward& a, const Context& context) {
  choose_pairs<PairsForward, UnitPairsForward>(a, context);
}

void skl_pairs_backward(const SklPairsBackward& a, const Context& context) {
  choose_pairs<PairsBackward, UnitPairsBackward>(a, context);
}

}  // namespace cib::cuda
