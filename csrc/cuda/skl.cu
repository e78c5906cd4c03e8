// The symmetrised divergence of matched rows: the mean of sinh^2((lp - lq) / 2) + (mu_p - mu_q)^2 (w_p + w_q) / 4.
//
// Inputs are ordered mu_p, mu_q, logvar_p, logvar_q, and the form for unit variances reads the first two.
// rows.h and moments.h split the work.
#include "cuda/moments.h"

namespace cib::cuda {
namespace {

template <class Real>
CIB_DEVICE Divergence<Real> divergence(const Array<Real, 4>& x) {
  return {x[0] - x[1], exp(-x[2]), exp(-x[3]), growth(x[2] - x[3])};
}

template <class Real, int Inputs>
struct DivergenceForward : ForwardForm<Real, 1, Inputs, 0, 1> {
  CIB_DEVICE Array<Real, 1> terms(int, Array<Real, Inputs> x, Array<Real, 1>, Array<Real, 1>) const {
    if constexpr (Inputs == 2) {
      return {{(x[0] - x[1]) * (x[0] - x[1]) / 2}};
    } else {
      return {{divergence(x).value()}};
    }
  }

  CIB_DEVICE Real finish(int64_t, int64_t, const Array<Moments<Real, 0, 1>, 1>& m) const { return m[0].mean[0]; }
};

template <class Real, int Inputs>
struct DivergenceBackward : GroupBackwardForm<Real, 1, Inputs> {
  CIB_DEVICE Real column(int, int64_t group, int64_t) const { return this->weight(0, group); }

  CIB_DEVICE Array<Real, Inputs> gradients(Real weight, Array<Real, Inputs> x) const {
    if constexpr (Inputs == 2) {
      return {{weight * (x[0] - x[1]), weight * (x[1] - x[0])}};
    } else {
      const Array<Real, 3> g = divergence(x).gradients();
      return {{weight * g[0], -weight * g[0], weight * g[1], weight * g[2]}};
    }
  }
};

template <int Inputs, class Args>
Side<Inputs> skl_side(const Args& a) {
  const Tensor inputs[] = {a.mu_p, a.mu_q, a.logvar_p, a.logvar_q};
  Side<Inputs> side;
  std::copy_n(inputs, Inputs, side.input);
  side.mask = a.mask;
  return side;
}

template <class Form>
void run_skl(const Launcher& launcher, const SklForward& a, Form form) {
  form.side[0] = skl_side<Form::kInputs>(a);
  write_totals(launcher, find_moments(launcher, form), a.mean, a.value, a.scale);
}

template <class Form>
void run_skl(const Launcher& launcher, const SklBackward& a, Form form) {
  const Tensor gradients[] = {a.grad_mu_p, a.grad_mu_q, a.grad_logvar_p, a.grad_logvar_q};
  form.side[0] = skl_side<Form::kInputs>(a);
  std::copy_n(gradients, Form::kInputs, form.gradient[0]);
  form.grad = a.grad_value;
  form.scale = a.scale;
  write_row_gradients(launcher, form);
}

template <template <class, int> class Form, class Args>
void choose_skl(const Args& a, const Context& context) {
  const Launcher launcher(context);
  with_real(a.mu_p, [&](auto zero) {
    using Real = decltype(zero);
    if (a.logvar_p.present() || a.logvar_q.present()) return run_skl(launcher, a, Form<Real, 4>{});
    run_skl(launcher, a, Form<Real, 2>{});
  });
}

}  // namespace

void skl_forward(const SklForward& a, const Context& context) { choose_skl<DivergenceForward>(a, context); }

void skl_backward(const SklBackward& a, const Context& context) { choose_skl<DivergenceBackward>(a, context); }

}  // namespace cib::cuda
