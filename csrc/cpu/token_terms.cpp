// The default loss's terms, from each sample's token mean m and total variance V: upper = V on each side, and
// skl = (V_v + V_l + |m_v - m_l|^2) / 2. A token's gradient is a multiple of the centred token plus a vector that the
// whole sample shares. Forward, a task takes a strip of features through both sides; backward, a block of rows.
#include "cpu/groups.h"

namespace cib::CIB_ISA {
namespace {

enum ScaleColumn { kInMean, kInUpper, kInSkl, kScaleColumns };

template <class T>
void forward(const TokenTermsForward& args, const Context& context) {
  using V = Vec<T>;
  const int64_t batch = args.t_v.size[0], features = std::max(args.t_v.size[2], args.t_l.size[2]);
  const bool comparable = args.t_v.size[2] == args.t_l.size[2];
  const RealRows real[2] = {{args.t_v, args.mask_v}, {args.t_l, args.mask_l}};
  Totals skl = Totals::by_feature(batch, features), upper[2] = {skl, skl};

  const auto run = [&](const Strip<T>& whole) {
    const int64_t b = whole.group;
    PerVector<Mean<V>, T> mean[2];
    PerVector<V, T> variance[2];
    for (int side = 0; side < 2; ++side) {
      const Tensor& tokens = side ? args.t_l : args.t_v;
      const Strip<T> strip{b, whole.begin, std::min(whole.end, tokens.size[2])};
      if (strip.end <= strip.begin) continue;
      const Matrix<T> stats(side ? args.stats_l : args.stats_v, b), means(side ? args.mean_l : args.mean_v);
      strip.moments(Matrix<T>(tokens, b), real[side][b], mean[side], variance[side]);
      upper[side].add(strip, [&](int64_t k, int64_t d, auto lanes) {
        store_stats(stats, 0, d, lanes, mean[side][k]);
        means.store(b, d, lanes, mean[side][k].shift + mean[side][k].remainder);
        return variance[side][k];
      });
    }
    if (!comparable) return;
    skl.add(whole, [&](int64_t k, int64_t, auto) {
      const V gap = mean[0][k].minus(mean[1][k]);
      return T(0.5) * (variance[0][k] + variance[1][k] + gap * gap);
    });
  };
  for_strips<T>(context, batch, features, element_count(args.t_v) + element_count(args.t_l), run);

  const auto paired = [&](int64_t b) { return real[0][b].count > 0 && real[1][b].count > 0; };
  const double in_skl = skl.finish<T>(args.skl, batch, true, paired);
  for (int side = 0; side < 2; ++side) {
    const auto counts = [&](int64_t b) { return real[side][b].count > 0; };
    const double in_upper = upper[side].template finish<T>(side ? args.upper_l : args.upper_v, batch, true, counts);
    for (int64_t b = 0; b < batch; ++b) {
      T* scale = elements<T>(args.scale) + (2 * b + side) * kScaleColumns;
      const double in_mean = counts(b) ? 1.0 / real[side][b].count : 0;
      scale[kInMean] = T(in_mean);
      scale[kInUpper] = T(in_mean * in_upper);
      scale[kInSkl] = comparable && paired(b) ? T(in_mean * in_skl) : 0;
    }
  }
  for (int64_t b = 0; b < batch; ++b) elements<bool>(args.paired)[b] = paired(b);
}

template <class T>
void backward_side(const TokenTermsBackward& args, const Context& context, int side) {
  using V = Vec<T>;
  const Tensor &tokens = side ? args.t_l : args.t_v, &gradient = side ? args.grad_t_l : args.grad_t_v;
  const auto body = [&](int64_t b, Rows rows) {
    const T* scale = elements<T>(args.scale) + (2 * b + side) * kScaleColumns;
    const bool in_skl = scale[kInSkl] != 0 && args.grad_skl.present();
    const T on_gap = in_skl ? scale[kInSkl] * element<T>(args.grad_skl) : 0, on_mean = scale[kInMean];
    const T on_token = on_gap + 2 * scale[kInUpper] * element<T>(side ? args.grad_upper_l : args.grad_upper_v);
    const Matrix<T> t(tokens, b), grad_t(gradient, b), grad_mean(side ? args.grad_mean_l : args.grad_mean_v);
    const Stats<T> own(side ? args.stats_l : args.stats_v, b), other(side ? args.stats_v : args.stats_l, b);
    for_vectors<T>(0, tokens.size[2], [&](int64_t d, auto lanes) CIB_LAMBDA {
      const auto mean = own.template load<Mean<V>>(0, d, lanes);
      V shared = on_mean * grad_mean.load(b, d, lanes);
      if (in_skl) shared += on_gap * mean.minus(other.template load<Mean<V>>(0, d, lanes));
      for (const int64_t i : rows) grad_t.store(i, d, lanes, on_token * mean.centre(t.load(i, d, lanes)) + shared);
    });
  };
  for_real_rows<T>(context, tokens, side ? args.mask_l : args.mask_v, {&gradient}, every_group, body);
}

}  // namespace

void token_terms_forward(const TokenTermsForward& args, const Context& context) {
  with_real_type(args.t_v, [&](auto zero) { forward<decltype(zero)>(args, context); });
}

void token_terms_backward(const TokenTermsBackward& args, const Context& context) {
  with_real_type(args.t_v, [&](auto zero) {
    for (int side = 0; side < 2; ++side) backward_side<decltype(zero)>(args, context, side);
  });
}

}  // namespace cib::CIB_ISA
