// The token terms of the default loss, from each sample's mean m and variance v on both sides:
// upper = sum v, skl = sum (v_v + v_l + (m_v - m_l)^2) / 2, and the means themselves.
//
// One block reads both sides of its features, so each direction is one pass. rows.h and moments.h split the work.
#include "cuda/moments.h"

namespace cib::cuda {
namespace {

// The last axis of `scale`.
enum { kInMean, kInUpper, kInSkl, kRoles };

// The values are upper_v, upper_l and skl.
template <class Real>
struct TokensForward : ForwardForm<Real, 2, 1, 1, 2, 3> {
  Tensor stats[2], mean[2];

  CIB_DEVICE Array<Real, 2> terms(int, Array<Real, 1> x, Array<Real, 1> shift, Array<Real, 1>) const {
    return Variance<Real>::terms(x[0] - shift[0]);
  }

  // Past the width of the narrower side, its moments are 0.
  CIB_DEVICE Array<Real, 3> finish(int64_t sample, int64_t d, const Array<Moments<Real, 1, 2>, 2>& m) const {
    Mean<Real> centre[2];
    Array<Real, 3> values;
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      centre[s] = {m[s].shift[0], m[s].mean[0]};
      values[s] = Variance<Real>::value(m[s].mean);
      const int64_t width = this->side[s].width();
      if (d >= width) continue;
      Stats<Real>(stats[s], sample, d).write(0, centre[s].shift, centre[s].remainder);
      elements<Real>(mean[s])[sample * width + d] = centre[s].shift + centre[s].remainder;
    }
    const Real gap = centre[0].minus(centre[1]);
    const bool compared = m[0].any && m[1].any && this->side[0].width() == this->side[1].width();
    values[2] = compared ? (values[0] + values[1] + gap * gap) / 2 : 0;
    return values;
  }
};

template <class Real>
__global__ void __launch_bounds__(kTotalsThreads)
    token_totals(const __grid_constant__ TokenTermsForward a, Totals totals) {
  auto& block = shared_memory<BlockReduce>();
  const int64_t shares = totals.groups * totals.per_group;
  Array<double, 3> sum{}, samples{};
  for (int64_t k = thread_index(); k < shares; k += kTotalsThreads) {
#pragma unroll
    for (int v = 0; v < 3; ++v) sum[v] += totals.shares[v * shares + k];
  }
  for (int64_t b = thread_index(); b < totals.groups; b += kTotalsThreads) {
    const bool visual = totals.counts[2 * b] > 0, text = totals.counts[2 * b + 1] > 0;
    samples[0] += visual;
    samples[1] += text;
    samples[2] += visual && text;
    elements<bool>(a.paired)[b] = visual && text;
  }
#pragma unroll
  for (int v = 0; v < 3; ++v) {
    samples[v] = fmax(block.sum(samples[v]), 1.0);
    sum[v] = block.sum(sum[v]);
    const Tensor& value = v == 0 ? a.upper_v : v == 1 ? a.upper_l : a.skl;
    if (thread_index() == 0) *elements<Real>(value) = static_cast<Real>(sum[v] / samples[v]);
  }
  for (int64_t k = thread_index(); k < 2 * totals.groups; k += kTotalsThreads) {
    const double row = totals.counts[k] > 0 ? 1 / static_cast<double>(totals.counts[k]) : 0;
    const bool compared = totals.counts[k ^ 1] > 0 && a.t_v.size[2] == a.t_l.size[2];
    Real* scale = elements<Real>(a.scale) + k * kRoles;
    scale[kInMean] = static_cast<Real>(row);
    scale[kInUpper] = static_cast<Real>(row / (k % 2 == 0 ? samples[0] : samples[1]));
    scale[kInSkl] = compared ? static_cast<Real>(row / samples[2]) : 0;
  }
}

// A token's gradient is slope * (t - m) + offset.
template <class Real>
struct TokensBackward : BackwardForm<Real, 2, 1> {
  Tensor grad_upper[2], grad_mean[2], grad_skl, scale, stats[2];

  struct Column {
    Mean<Real> own;
    Real slope, offset;
  };

  CIB_DEVICE const Real* weights(int s, int64_t sample) const {
    return elements<Real>(scale) + (sample * 2 + s) * kRoles;
  }

  CIB_DEVICE bool counts(int s, int64_t sample) const { return weights(s, sample)[kInMean] != 0; }

  CIB_DEVICE Column column(int s, int64_t sample, int64_t d) const {
    const Real* weight = weights(s, sample);
    Column c{Stats<Real>(stats[s], sample, d).mean(0), 0, 0};
    if (grad_upper[s].present()) c.slope = 2 * weight[kInUpper] * *elements<Real>(grad_upper[s]);
    if (grad_mean[s].present()) {
      c.offset = weight[kInMean] * elements<Real>(grad_mean[s])[sample * grad_mean[s].stride[1] + d];
    }
    if (grad_skl.present() && weight[kInSkl] != 0) {
      const Real skl = weight[kInSkl] * *elements<Real>(grad_skl);
      c.slope += skl;
      c.offset += skl * c.own.minus(Stats<Real>(stats[1 - s], sample, d).mean(0));
    }
    return c;
  }

  // A token that enters no differentiated term by its value may be NaN.
  CIB_DEVICE Array<Real, 1> gradients(const Column& c, Array<Real, 1> x) const {
    return {{c.slope == 0 ? c.offset : c.slope * c.own.centre(x[0]) + c.offset}};
  }
};

}  // namespace

void token_terms_forward(const TokenTermsForward& a, const Context& context) {
  const Launcher launcher(context);
  with_real(a.t_v, [&](auto zero) {
    using Real = decltype(zero);
    const TokensForward<Real> form{
        {{{{a.t_v}, a.mask_v}, {{a.t_l}, a.mask_l}}}, {a.stats_v, a.stats_l}, {a.mean_v, a.mean_l}};
    launcher.launch(token_totals<Real>, {1, kTotalsThreads, sizeof(BlockReduce)}, a, find_moments(launcher, form));
  });
}

void token_terms_backward(const TokenTermsBackward& a, const Context& context) {
  const Launcher launcher(context);
  with_real(a.t_v, [&](auto zero) {
    using Real = decltype(zero);
    const BackwardForm<Real, 2, 1> tokens{{{{a.t_v}, a.mask_v}, {{a.t_l}, a.mask_l}}, {{a.grad_t_v}, {a.grad_t_l}}};
    const TokensBackward<Real> form{tokens,
                                    {a.grad_upper_v, a.grad_upper_l},
                                    {a.grad_mean_v, a.grad_mean_l},
                                    a.grad_skl,
                                    a.scale,
                                    {a.stats_v, a.stats_l}};
    write_row_gradients(launcher, form);
  });
}

}  // namespace cib::cuda
