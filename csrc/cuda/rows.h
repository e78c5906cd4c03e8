// Streaming over the rows of [G, N, D] tensors, for the ops whose cost is their memory traffic.
//
// A block of four warps takes one group, 32 packs of features and one part of the rows. A warp reads a row's 32 packs
// at once, and the warps take turns at the real rows, so padding is never read. This file has that walk and the
// backward kernel; moments.h has the forward kernels. Both are given the maths of one feature as a struct, the form.
#pragma once

#include "cuda/launch.h"
#include "cuda/pack.h"

namespace cib::cuda {

constexpr int kRowWarps = 4;
constexpr int kRowThreads = kRowWarps * kWarp;

// Tensors that share their rows and a mask. The first is present; an absent one reads as zeros.
template <int Inputs>
struct Side {
  Tensor input[Inputs];
  Tensor mask;

  CIB_INLINE int64_t rows() const { return input[0].rows; }
  CIB_INLINE int64_t width() const { return input[0].width; }
};

// The extents of all of a form's sides together.
struct Extents {
  int64_t groups = 0, rows = 0, width = 0;
  bool all_16_bit = true;

  template <int Inputs, int Sides>
  explicit Extents(const Side<Inputs> (&sides)[Sides]) {
    for (const Side<Inputs>& side : sides) {
      groups = side.input[0].groups;
      rows = std::max(rows, side.rows());
      width = std::max(width, side.width());
      for (const Tensor& x : side.input) all_16_bit = all_16_bit && x.dtype != DType::F32;
    }
  }
};

// Calls f with the pack that makes a thread's loads 16 bytes wide. Forms with many terms have no registers for eight.
template <class Form, class F>
void with_pack(const Extents& extents, F f) {
  using Real = typename Form::Real;
  if constexpr (std::is_same_v<Real, float> && Form::kWidest == 8) {
    if (extents.all_16_bit) return f(Pack<float, 8>{});
  }
  f(Pack<Real>{});
}

// Blocks to a multiprocessor, which sets the register limit. Left to choose, ptxas spills to fit one more.
template <class Form, class P>
constexpr int kRowBlocks = Form::kInputs * sizeof(P) * sizeof(typename P::Real) == 64 ? 6 : 3;

struct Split {
  int64_t tiles, parts;  // of the features, of the rows
};

// A block's place in a Split, and the first feature of one thread.
template <class P>
struct Place {
  int64_t tile, part, group, column;

  CIB_DEVICE explicit Place(const Split& split) {
    BlockIndex index;
    tile = index.next(split.tiles);
    part = index.next(split.parts);
    group = index.last();
    column = (tile * kWarp + lane_index()) * P::kWidth;
  }
};

struct Range {
  int64_t begin, end;
};

CIB_DEVICE Range part_of(int64_t rows, int64_t part, int64_t parts) {
  const int64_t each = parts == 1 ? rows : ceil_div(rows, parts);
  return {least(part * each, rows), least((part + 1) * each, rows)};
}

// Calls f(row, packs of the first `Used` inputs) for row first + k, for each bit k of `rows`.
template <class P, int Used, int Inputs, class F>
CIB_DEVICE void read_rows(const Side<Inputs>& side, const Place<P>& place, int64_t first, unsigned rows, F f) {
  constexpr int kInFlight = Used == 1 ? 4 : 2;
#pragma unroll 1
  while (rows) {
    Bits bits[kInFlight][Used];
    int offset[kInFlight];
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      offset[u] = __ffs(static_cast<int>(rows)) - 1;
      rows &= rows - 1;
#pragma unroll
      for (int k = 0; k < Used; ++k) {
        bits[u][k] = fetch<P>(side.input[k], place.group, first + offset[u], place.column, offset[u] >= 0);
      }
    }
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      if (offset[u] < 0) continue;
      Array<P, Used> x;
#pragma unroll
      for (int k = 0; k < Used; ++k) x[k] = decode<P>(bits[u][k], side.input[k].dtype);
      f(first + offset[u], x);
    }
  }
}

// Feature e of each pack.
template <class P, int N>
CIB_DEVICE Array<typename P::Real, N> feature(const Array<P, N>& packs, int e) {
  Array<typename P::Real, N> x;
#pragma unroll
  for (int k = 0; k < N; ++k) x[k] = packs[k][e];
  return x;
}

template <class Real>
CIB_DEVICE Growth<Real> growth(Real x) {
  const Real large1 = expm1(fabs(x)), large = large1 + 1, small = 1 / large;
  const Real small1 = large1 > 1 ? small - 1 : -large1 * small;
  return x < 0 ? Growth<Real>{small, large, small1, large1} : Growth<Real>{large, small, large1, small1};
}

// The statistics of one feature in a contiguous [G, S, D] tensor.
template <class Real>
struct Stats {
  Real* first;
  int64_t width;

  CIB_DEVICE Stats(const Tensor& stats, int64_t group, int64_t column)
      : first(elements<Real>(stats) + group * stats.rows * stats.width + column), width(stats.width) {}
  CIB_DEVICE Real& operator[](int k) const { return first[k * width]; }
  CIB_DEVICE Mean<Real> mean(int k) const { return {(*this)[k], (*this)[k + 1]}; }

  template <class... T>
  CIB_DEVICE void write(int k, T... values) const {
    (((*this)[k++] = values), ...);
  }
};

// The base of the backward forms. Each adds
//   counts(side, group)            whether the group's rows have a gradient
//   column(side, group, feature)   whatever `gradients` needs to know about that feature
//   gradients(column, inputs)      one row's gradients
template <class R, int Sides, int Inputs, int Widest = 8>
struct BackwardForm {
  using Real = R;
  static constexpr int kSides = Sides, kInputs = Inputs, kWidest = Widest;

  Side<Inputs> side[Sides];
  Tensor gradient[Sides][Inputs];
};

// The same for an op with one value per group.
template <class Real, int Sides, int Inputs, int Widest = 8>
struct GroupBackwardForm : BackwardForm<Real, Sides, Inputs, Widest> {
  Tensor grad, scale, stats;

  CIB_DEVICE bool counts(int s, int64_t group) const { return elements<Real>(scale)[group * Sides + s] != 0; }

  // The factor on each of a row's gradients.
  CIB_DEVICE Real weight(int s, int64_t group) const {
    return elements<Real>(grad)[group * grad.step] * elements<Real>(scale)[group * Sides + s];
  }
};

template <class Form, class P>
__global__ void __launch_bounds__(kRowThreads, kRowBlocks<Form, P>)
    row_gradients(const __grid_constant__ Form form, Split split) {
  constexpr int kInputs = Form::kInputs;
  constexpr unsigned kEveryFourth = 0x11111111u;
  static_assert(kRowWarps == 4);
  const Place<P> place(split);
#pragma unroll 1
  for (int s = 0; s < Form::kSides; ++s) {
    const auto& side = form.side[s];
    const Range range = part_of(side.rows(), place.part, split.parts);
    const bool counts = form.counts(s, place.group);
    decltype(form.column(0, 0, 0)) column[P::kWidth];
#pragma unroll
    for (int e = 0; e < P::kWidth; ++e)
      column[e] = form.column(s, place.group, least(place.column + e, side.width() - 1));

#pragma unroll 1
    for (int64_t first = range.begin; first < range.end; first += kWarp) {
      const unsigned inside = range.end - first >= kWarp ? kAllLanes : (1u << (range.end - first)) - 1;
      const unsigned mine = inside & (kEveryFourth << warp_index());
      const unsigned real = counts ? real_rows(side.mask, place.group, first, range.end) : 0;
      read_rows<P, kInputs>(side, place, first, mine & real, [&](int64_t row, const Array<P, kInputs>& x) {
        Array<P, kInputs> result;
#pragma unroll
        for (int e = 0; e < P::kWidth; ++e) {
          const auto gradients = form.gradients(column[e], feature(x, e));
#pragma unroll
          for (int k = 0; k < kInputs; ++k) result[k][e] = gradients[k];
        }
#pragma unroll
        for (int k = 0; k < kInputs; ++k) store(form.gradient[s][k], place.group, row, place.column, result[k]);
      });
#pragma unroll 1
      for (unsigned padding = mine & ~real; padding; padding &= padding - 1) {
        const int64_t row = first + __ffs(static_cast<int>(padding)) - 1;
#pragma unroll 1
        for (int k = 0; k < kInputs; ++k) store(form.gradient[s][k], place.group, row, place.column, P{});
      }
    }
  }
}

// One launch.
template <class Form>
void write_row_gradients(const Launcher& launcher, const Form& form) {
  const Extents extents(form.side);
  if (extents.groups == 0 || extents.rows == 0) return;
  with_pack<Form>(extents, [&](auto pack) {
    using P = decltype(pack);
    const int64_t tiles = ceil_div(extents.width, kWarp * P::kWidth);
    // Several waves, so that the last one matters little, of parts long enough to repay reading the statistics.
    const int64_t wanted = ceil_div(32 * launcher.multiprocessors(), extents.groups * tiles);
    const Split split{tiles, std::min(wanted, ceil_div(extents.rows, kWarp))};
    launcher.launch(row_gradients<Form, P>, {extents.groups * tiles * split.parts, kRowThreads}, form, split);
  });
}

}  // namespace cib::cuda
