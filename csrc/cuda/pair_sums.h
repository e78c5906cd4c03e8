// A sum over the features for every pair of a row of x and a row of y, tiled like a matrix product.
//
// A block stages a few features of its rows in shared memory, and fetches the next few while it works on them. A
// thread keeps 4 x 4 pairs in registers. Small problems take small tiles and slice the features over neighbouring
// lanes instead, so that they still spread over the whole card.
#pragma once

#include "cuda/launch.h"
#include "cuda/pack.h"

namespace cib::cuda {

// Rows [first, first + count) of each group.
struct Span {
  int64_t first, count;
};

// The base of the pair forms. Padding reads as zeros. Each form adds
//   Real, Total        the types of a term and of the finished sum
//   kLogvar            whether w is a log-variance for each row of y, or one weight vector for all
//   add(sum, x, y, w)  sum plus one term, where w is the weight or exp(-logvar)
//   offset()           added to each sum; with kLogvar, the sum of the log-variances is added instead
//   write(group, i, j, sum)
struct PairForm {
  Tensor x, y, w, mask;
  Span groups, rows, columns;
};

template <int Edge, int Slices, int Steps>
struct PairShape {
  static constexpr int kEdge = Edge, kSlices = Slices, kSteps = Steps;  // threads along a side, lanes on one pair
  static constexpr int kThreads = Edge * Edge * Slices;
  static constexpr int kRows = 4 * Edge;
  static constexpr int kPacks = Slices * Steps;  // staged per row
};

template <class Form, class Shape>
struct PairMemory {
  using P = Pack<typename Form::Real>;
  // The extra pack puts neighbouring rows in different banks.
  P x[Shape::kRows][Shape::kPacks + 1], y[Shape::kRows][Shape::kPacks + 1];
  P w[Form::kLogvar ? Shape::kRows : 1][Shape::kPacks + 1];
  double logvar_sum[Shape::kRows];
};

// One thread's share of moving a tile's rows to shared memory: the same pack of kLoads rows.
template <class Form, class Shape>
struct PairStage {
  using P = Pack<typename Form::Real>;
  static constexpr int kRowStep = Shape::kThreads / Shape::kPacks, kLoads = Shape::kRows / kRowStep;

  const Form& form;
  const int64_t group, first_i, first_j;
  const int row = thread_index() / Shape::kPacks, pack = thread_index() % Shape::kPacks;
  bool real_i[kLoads], real_j[kLoads];
  Bits x[kLoads], y[kLoads], w[kLoads];
  double logvar_sum[kLoads];

  CIB_DEVICE PairStage(const Form& pairs, int64_t g, int64_t i, int64_t j)
      : form(pairs), group(g), first_i(i), first_j(j) {
#pragma unroll
    for (int q = 0; q < kLoads; ++q) {
      const int r = row + q * kRowStep;
      real_i[q] = i + r < form.rows.first + form.rows.count && is_real(form.mask, group, i + r);
      real_j[q] = j + r < form.columns.first + form.columns.count && is_real(form.mask, group, j + r);
      logvar_sum[q] = 0;
    }
  }

  CIB_DEVICE void start(int64_t first_feature) {
    const int64_t column = first_feature + pack * P::kWidth;
#pragma unroll
    for (int q = 0; q < kLoads; ++q) {
      const int r = row + q * kRowStep;
      x[q] = fetch<P>(form.x, group, first_i + r, column, real_i[q]);
      y[q] = fetch<P>(form.y, group, first_j + r, column, real_j[q]);
      if constexpr (Form::kLogvar) w[q] = fetch<P>(form.w, group, first_j + r, column, real_j[q]);
    }
    if constexpr (!Form::kLogvar) w[0] = fetch<P>(form.w, 0, 0, column, row == 0);
  }

  CIB_DEVICE void finish(PairMemory<Form, Shape>& memory) {
#pragma unroll
    for (int q = 0; q < kLoads; ++q) {
      const int r = row + q * kRowStep;
      memory.x[r][pack] = decode<P>(x[q], form.x.dtype);
      memory.y[r][pack] = decode<P>(y[q], form.y.dtype);
      if constexpr (Form::kLogvar) {
        P logvar = decode<P>(w[q], form.w.dtype);
#pragma unroll
        for (int e = 0; e < P::kWidth; ++e) {
          logvar_sum[q] += logvar[e];
          logvar[e] = exp(-logvar[e]);
        }
        memory.w[r][pack] = logvar;
      }
    }
    if constexpr (!Form::kLogvar) {
      if (row == 0) memory.w[0][pack] = decode<P>(w[0], form.w.dtype);
    }
  }

  CIB_DEVICE void share_logvar_sums(PairMemory<Form, Shape>& memory) const {
#pragma unroll
    for (int q = 0; q < kLoads; ++q) {
      const double sum = warp_sum<Shape::kPacks>(logvar_sum[q]);
      if (pack == 0) memory.logvar_sum[row + q * kRowStep] = sum;
    }
    __syncthreads();
  }
};

// For sm_80, ptxas would hold the critic's kernel to 128 registers, and spill one. A least number of blocks lifts that.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 800
constexpr bool kLiftsRegisters = true;
#else
constexpr bool kLiftsRegisters = false;
#endif

template <class Form, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, kLiftsRegisters && !Form::kLogvar ? 1 : 0)
    sum_pairs(const __grid_constant__ Form form) {
  using Real = typename Form::Real;
  using Total = typename Form::Total;
  using P = Pack<Real>;
  constexpr int kEdge = Shape::kEdge, kSlices = Shape::kSlices, kFeatures = Shape::kPacks * P::kWidth;
  auto& memory = shared_memory<PairMemory<Form, Shape>>();
  BlockIndex index;
  const int64_t first_j = form.columns.first + index.next(ceil_div(form.columns.count, Shape::kRows)) * Shape::kRows;
  const int64_t first_i = form.rows.first + index.next(ceil_div(form.rows.count, Shape::kRows)) * Shape::kRows;
  const int64_t group = form.groups.first + index.last(), width = form.x.width;
  const int slice = thread_index() % kSlices;
  const int own_j = thread_index() / kSlices % kEdge, own_i = thread_index() / kSlices / kEdge;

  // A sum is high + low. Terms go into low, which moves to high every 16 or fewer and keeps what rounding left over.
  Real high[4][4] = {}, low[4][4] = {};
  PairStage<Form, Shape> stage(form, group, first_i, first_j);
#pragma unroll 1
  for (int64_t next = 0; next < width + kFeatures; next += kFeatures) {
    if (next > 0) {
      __syncthreads();
      stage.finish(memory);
      __syncthreads();
    }
    stage.start(next);
    if (next == 0) continue;
#pragma unroll 1
    for (int step = 0; step < Shape::kSteps; ++step) {
      const int pack = step * kSlices + slice;
      P x[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) x[r] = memory.x[own_i + r * kEdge][pack];
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const P y = memory.y[own_j + c * kEdge][pack], w = memory.w[Form::kLogvar ? own_j + c * kEdge : 0][pack];
#pragma unroll
        for (int k = 0; k < 4 * P::kWidth; ++k) {
          const int r = k % 4, e = k / 4;
          low[r][c] = Form::add(low[r][c], x[r][e], y[e], w[e]);
        }
      }
    }
#pragma unroll
    for (int k = 0; k < 16; ++k) {
      Real &h = high[k / 4][k % 4], &l = low[k / 4][k % 4];
      const Real sum = h + l;
      l = isfinite(sum) ? l - (sum - h) : 0;
      h = sum;
    }
  }

  Total offset = 0;
  if constexpr (Form::kLogvar) {
    stage.share_logvar_sums(memory);
  } else {
    offset = form.offset();
  }
#pragma unroll
  for (int k = 0; k < 16; ++k) {
    const int r = own_i + k / 4 * kEdge, c = own_j + k % 4 * kEdge;
    const Total sum = warp_sum<kSlices>(Total{high[k / 4][k % 4]} + Total{low[k / 4][k % 4]});
    if constexpr (Form::kLogvar) offset = memory.logvar_sum[c];
    const bool inside =
        first_i + r < form.rows.first + form.rows.count && first_j + c < form.columns.first + form.columns.count;
    if (inside && slice == k % kSlices) form.write(group, first_i + r, first_j + c, sum + offset);
  }
}

// One launch, with the largest tile that is mostly filled and gives every multiprocessor a block.
template <class Form>
void write_pair_sums(const Launcher& launcher, const Form& form) {
  const auto blocks = [&](int rows) {
    return form.groups.count * ceil_div(form.rows.count, rows) * ceil_div(form.columns.count, rows);
  };
  const auto run = [&](auto shape) {
    using Shape = decltype(shape);
    launcher.launch(sum_pairs<Form, Shape>, {blocks(Shape::kRows), Shape::kThreads, sizeof(PairMemory<Form, Shape>)},
                    form);
  };
  if constexpr (std::is_same_v<typename Form::Real, float>) {  // float64 is for checking, and one shape serves it
    const int64_t shorter = std::min(form.rows.count, form.columns.count);
    if (shorter > 48 && blocks(64) >= launcher.multiprocessors()) return run(PairShape<16, 1, 4>{});
    if (shorter <= 8 || blocks(16) < launcher.multiprocessors()) return run(PairShape<1, 32, 1>{});
  }
  run(PairShape<4, 8, 2>{});
}

}  // namespace cib::cuda
