// The last step of the Gaussian forward kernels: from shares of each group's value to `value` and `scale`.
#pragma once

#include "cuda/launch.h"

namespace cib::cuda {

constexpr int kTotalsThreads = 512;

struct Totals {
  double* shares;   // [groups, per_group]; 0 for a group that does not count
  int64_t* counts;  // [groups, sides]: real rows. A group counts if no side has 0.
  int64_t groups, per_group;
  int sides;
  int fewest_with_gradient = 1;  // a group of fewer rows may count, but has scale 0
};

// One launch. `scale` is [groups, sides].
void write_totals(const Launcher& launcher, const Totals& totals, bool mean, const Tensor& value, const Tensor& scale);

}  // namespace cib::cuda
