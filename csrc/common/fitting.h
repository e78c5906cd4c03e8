// A two-layer critic that fits itself, in three calls: CriticRows, CriticGradient and CriticUpdate. Between the last
// two, several processes can average the gradient.
//
// With a = rows_v weight_v^T + bias_v and b = rows_l weight_l^T, the bound's kernels give the value and the gradients
// of a and b. Every other gradient is a Product of those with the rows or the weights.
#pragma once

#include <math.h>

#include "common/gaussian.h"

namespace cib {

constexpr int kMostFittedRows = 1024, kFittedWeights = 5;

// Feature f of a folded row is the sum of features f, f + folded, ... of the whole row, times this.
CIB_INLINE float fold_factor(int64_t f, int64_t folded, int64_t whole) {
  return 1 / sqrtf(float(whole / folded + (f < whole % folded)));
}

// Where each weight's gradient starts in `gradients`, and then the two numbers that follow them.
struct GradientLayout {
  int64_t weight_v, bias_v, weight_l, weight, bias, taken, step;

  template <class Args>
  CIB_INLINE explicit GradientLayout(const Args& a)
      : weight_v(0),
        bias_v(a.weight_v.rows * a.weight_v.width),
        weight_l(bias_v + a.weight_v.rows),
        weight(weight_l + a.weight_l.rows * a.weight_l.width),
        bias(weight + a.weight_v.rows),
        taken(bias + 1),
        step(taken + 1) {}

  // A step is taken if the mean of `taken` over the processes is above 0: one had a pair, and none overflowed.
  CIB_INLINE void write_ending(const CriticGradient& a, bool has_pairs) const {
    float* const to = elements<float>(a.gradients);
    to[taken] = isfinite(*elements<float>(a.value)) ? float(has_pairs) : NAN;
    to[step] = float(*elements<int64_t>(a.step));
  }
};

// out[r, f] = sum over k of left[r * left_row + k * left_step] * right[k * right_row + f].
struct Product {
  const float *left, *right;
  float* out;
  int64_t left_row, left_step, right_row;
  int64_t rows, depth, width;
};

// Adam with torch's defaults, but with the gradient clipped as `_clip` of cibext/_regulariser/_adam.py does.
struct Adam {
  static constexpr float kClip = 10, kLeastLimit = 1e-3f, kEpsilon = 1e-8f;
  float limit_factor, rate, inverse_correction;

  // `done` counts the earlier steps.
  CIB_INLINE Adam(float lr, float done) {
    const auto share = [](float steps, float log_beta) { return -expm1f(steps * log_beta); };  // 1 - beta^steps
    constexpr float kLogBeta1 = -0.105360515657826f, kLogBeta2 = -0.00100050033358353f;
    limit_factor = kClip / sqrtf(share(fmaxf(done, 1), kLogBeta2));
    rate = lr / share(done + 1, kLogBeta1), inverse_correction = 1 / sqrtf(share(done + 1, kLogBeta2));
  }

  // Returns what to add to the weight. As in torch, `mean` is that of the gradient of what is minimised.
  template <class V, class Root>
  CIB_INLINE V step(V gradient, V& mean, V& square, Root root) const {
    const V limit = root(square) * limit_factor + kLeastLimit;
    V g = gradient == gradient ? -gradient : V{};
    g = g > limit ? limit : g, g = g < -limit ? -limit : g;
    mean += (g - mean) * 0.1f, square = square * 0.999f + g * g * 0.001f;
    return -rate * mean / (root(square) * inverse_correction + kEpsilon);
  }
};

// One weight's part of an update.
struct Fitted {
  float *weight, *mean, *square, *gradient;
  int64_t count;
};

inline Array<Fitted, kFittedWeights> fitted_weights(const CriticUpdate& a) {
  const GradientLayout at(a);
  const auto part = [&](const Tensor& weight, const Tensor& mean, const Tensor& square, int64_t first) {
    return Fitted{elements<float>(weight), elements<float>(mean), elements<float>(square),
                  elements<float>(a.gradients) + first, weight.rows * weight.width};
  };
  return {{part(a.weight_v, a.mean_0, a.square_0, at.weight_v), part(a.bias_v, a.mean_1, a.square_1, at.bias_v),
           part(a.weight_l, a.mean_2, a.square_2, at.weight_l), part(a.weight, a.mean_3, a.square_3, at.weight),
           part(a.bias, a.mean_4, a.square_4, at.bias)}};
}

}  // namespace cib
