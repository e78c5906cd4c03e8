// The token kernels with normalisation, where a block holds whole rows.
//
// A thread owns a few packs of features and takes them through the chunk two rows at a time, while the next two are on
// their way from memory. One reduction over the block, with one barrier, gives all that a pair of rows needs.
//
// Normalised rows are rounded at the scale of 1, so their means need no second part, and a Line is slope y + k.
#pragma once

#include "cuda/chunks.h"

namespace cib::cuda {

template <class S>
struct WholeRows {
  using P = typename S::P;
  using Real = typename S::Real;
  // These give the widths of `widest_normalised` in cibext/ops/tokens.py.
  static constexpr int kMostThreads = 512, kFeatures = sizeof(Real) == 4 ? 16 : 4;
  static constexpr int kPacks = kFeatures / P::kWidth;  // of one thread
  using Row = Array<P, kPacks>;

  // Chunks are as short as lets the card hold them all at once. Each costs a row of sums, hence `shortest`.
  template <class Args>
  static ChunkPlan plan(const Launcher& launcher, const Args& a, int64_t shortest) {
    const int64_t threads = ceil_div(wider_side(a), kFeatures * kWarp) * kWarp;
    if (threads > kMostThreads) throw std::runtime_error("cibext: these rows are too wide to normalise in the kernel");
    const Chunks longest(a, kLongestChunk);
    const int64_t resident = kMostThreads / threads * launcher.multiprocessors();
    const int64_t per_group = std::max(resident / std::max<int64_t>(a.t_v.groups, 1), longest.per_group);
    const int64_t length = std::max(ceil_div(longest.rows, 2 * per_group) * 2, shortest);
    return {Chunks(a, length), 1, static_cast<int>(threads)};
  }

  // The first feature of this thread's pack j.
  static CIB_DEVICE int column(int j) { return (j * static_cast<int>(blockDim.x) + thread_index()) * P::kWidth; }

  static CIB_DEVICE ChunkColumns<S> columns(const Tensor& x, const Chunk& chunk) {
    return {x, chunk, column(0), static_cast<int>(blockDim.x) * P::kWidth};
  }

  // Calls f(j, e) for feature e of each pack j.
  template <class F>
  static CIB_DEVICE void each(F f) {
#pragma unroll
    for (int k = 0; k < kFeatures; ++k) f(k / P::kWidth, k % P::kWidth);
  }
};

// The lower half of every warp finishes a pair's first row, and the upper half its second.
constexpr int kHalfWarp = kWarp / 2;
CIB_DEVICE bool in_upper_half() { return lane_index() >= kHalfWarp; }

template <class T>
CIB_DEVICE Array<T, 2> from_both_halves(T own) {
  const T other = __shfl_xor_sync(kAllLanes, own, kHalfWarp);
  return {{in_upper_half() ? other : own, in_upper_half() ? own : other}};
}

// Sums over the block, of up to four numbers for each row of a pair. Every thread must call.
template <class Real>
class PairSums {
 public:
  // Calls take turns at the first axis, so that none writes what the one before may still be reading.
  struct Memory {
    Real sums[2][4][kWarp];
    ChunkRows::Memory rows;
  };

  // Returns the sums of this half's row.
  template <int N>
  CIB_DEVICE Array<Real, N> operator()(const Array<Real, N>& first, const Array<Real, N>& second) {
    auto& memory = shared_memory<Memory>().sums[turn_ ^= 1];
    const bool upper = in_upper_half();
    const int in_half = lane_index() % kHalfWarp;
    Array<Real, N> sum;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const Real given = __shfl_xor_sync(kAllLanes, upper ? first[k] : second[k], kHalfWarp);
      sum[k] = (upper ? second[k] : first[k]) + given;
    }
    over_half(sum);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (in_half == warp_index()) memory[k][lane_index()] = sum[k];
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < N; ++k) sum[k] = in_half < warp_count() ? memory[k][lane_index()] : 0;
    over_half(sum);
    return sum;
  }

  // Of one number, for all threads.
  CIB_DEVICE Real operator()(Real x) { return operator()<1>({{x}}, {{x}})[0]; }

 private:
  template <int N>
  static CIB_DEVICE void over_half(Array<Real, N>& sum) {
#pragma unroll
    for (int step = kHalfWarp / 2; step > 0; step /= 2) {
      Array<Real, N> other;
#pragma unroll
      for (int k = 0; k < N; ++k) other[k] = __shfl_xor_sync(kAllLanes, sum[k], step);
#pragma unroll
      for (int k = 0; k < N; ++k) sum[k] += other[k];
    }
  }

  int turn_ = 0;
};

// Walks some rows of a chunk in pairs. A row that is not there reads as zeros, and so do features past the end.
template <class S>
class RowPairs {
 public:
  using W = WholeRows<S>;
  using Real = typename S::Real;

  typename W::Row x[2];
  int row[2];  // in the chunk; -1 for none

  CIB_DEVICE RowPairs(const ChunkColumns<S>& from, RowBits rows) : from_(from), rows_(rows) {
    if constexpr (kAhead) fetch(0), fetch(1);
  }

  CIB_DEVICE bool next() {
    if (kAhead ? coming_[0] < 0 : !rows_) return false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if constexpr (!kAhead) fetch(r);
      row[r] = coming_[r];
#pragma unroll
      for (int j = 0; j < W::kPacks; ++j) x[r][j] = from_.decoded(bits_[r][j]);
    }
    // Decoding after the next loads had started would wait for those too: the hardware counts them together.
    if constexpr (kAhead) W::each([&](int j, int e) { compute_here(x[0][j][e]), compute_here(x[1][j][e]); });
    if constexpr (kAhead) fetch(0), fetch(1);
    return true;
  }

  // The norm of this half's row, and with `Weighted` its sum of x * weight. Every thread must call.
  // Rows that must be summed again are moved in `x`, so the norm's shift stays 0.
  template <bool Weighted>
  CIB_DEVICE RowNorm<Real> measure(PairSums<Real>& over_block, Real inverse_width, const typename W::Row& weight,
                                   Real& weighted) {
    RowNorm<Real> norm;
#pragma unroll 1
    for (bool again = false;; again = true) {
      Array<Real, Weighted ? 3 : 2> sums[2] = {};
      W::each([&](int j, int e) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          sums[r][0] += x[r][j][e], sums[r][1] += x[r][j][e] * x[r][j][e];
          if constexpr (Weighted) sums[r][2] += x[r][j][e] * weight[j][e];
        }
      });
      const auto sum = over_block(sums[0], sums[1]);
      if constexpr (Weighted) weighted = sum[2];
      const bool settled = norm.measure(sum[0], sum[1], inverse_width);
      if (__ballot_sync(kAllLanes, !settled) == 0 || again) return norm;
      const auto mean = from_both_halves(norm.remainder);
      W::each([&](int j, int e) {
        if (from_.has(j, e)) x[0][j][e] -= mean[0], x[1][j][e] -= mean[1];
      });
    }
  }

 private:
  static constexpr bool kAhead = S::kRegular;  // the other kernels have no registers to spare

  CIB_DEVICE void fetch(int r) {
    coming_[r] = take_row(rows_);
#pragma unroll
    for (int j = 0; j < W::kPacks; ++j) bits_[r][j] = from_.fetch(coming_[r], j, coming_[r] >= 0);
  }

  const ChunkColumns<S>& from_;
  RowBits rows_;
  int coming_[2];
  Bits bits_[2][W::kPacks];
};

// Welford's running mean for each feature, and one sum of squares for them all.
template <class S>
__global__ void __launch_bounds__(WholeRows<S>::kMostThreads)
    sum_normalised(const __grid_constant__ TokenTermsForward a, const __grid_constant__ ChunkPlan plan,
                   const __grid_constant__ TokenScratch<typename S::Real> scratch) {
  using W = WholeRows<S>;
  using P = typename S::P;
  using Real = typename S::Real;
  const Chunk chunk = plan.chunks[blockIdx.x];
  const ChunkRows rows(a, chunk, shared_memory<typename PairSums<Real>::Memory>().rows);
  PairSums<Real> over_block;
#pragma unroll 1
  for (int side = 0; side < kModalities; ++side) {
    const int64_t slot = int64_t{blockIdx.x} * kModalities + side;
    if (thread_index() == 0) scratch.rows[slot] = __popcll(rows.on(side));
    if (!rows.on(side)) continue;
    const auto from = W::columns(tokens_of(side, a), chunk);
    RowPairs<S> pair(from, rows.on(side));
    const Real inverse_width = 1 / static_cast<Real>(tokens_of(side, a).width);
    typename W::Row mean{};
    Real squares = 0, count = in_upper_half() ? 2 : 1, unused;
#pragma unroll 1
    for (; pair.next(); count += 2) {
      const auto share = from_both_halves(1 / count);
      const auto norm = pair.template measure<false>(over_block, inverse_width, mean, unused);
      const auto scale = from_both_halves(norm.inverse_std), base = from_both_halves(norm(Real{0}));
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (r > 0 && pair.row[r] < 0) continue;
        Real gaps[2] = {};
        W::each([&](int j, int e) {
          Real gap = fma(pair.x[r][j][e], scale[r], base[r]) - mean[j][e];
          if (!S::kRegular && !from.has(j, e)) gap = 0;
          if (from.has(j)) mean[j][e] += gap * share[r], gaps[e % 2] += gap * gap;
        });
        squares += (gaps[0] + gaps[1]) * (1 - share[r]);
      }
    }
    const RealRow<P> kept{scratch.shift + slot * scratch.pitch, scratch.pitch};
#pragma unroll
    for (int j = 0; j < W::kPacks; ++j) kept.store(W::column(j), mean[j]);
    squares = over_block(squares);
    if (thread_index() == 0) scratch.squares[slot] = squares;
  }
}

// Adds one side's part of k, for this thread's features.
template <class S>
CIB_DEVICE void add_intercepts(const TokenTermsBackward& a, int64_t sample, int side,
                               const Pulls<typename S::Real>& pulls, typename WholeRows<S>::Row& k) {
  using W = WholeRows<S>;
  using P = typename S::P;
  const auto own = real_row<P>(of_side(side, a.stats_v, a.stats_l), sample, kMeanShift);
  const auto other = real_row<P>(of_side(side, a.stats_l, a.stats_v), sample, kMeanShift, equal_widths(a));
  const auto grad_mean = real_row<P>(of_side(side, a.grad_mean_v, a.grad_mean_l), 0, sample);
  typename W::Row mine, theirs, grad;
#pragma unroll
  for (int j = 0; j < W::kPacks; ++j) {
    mine[j] = own.template load<S::kRegular>(W::column(j));
    theirs[j] = other.template load<S::kRegular>(W::column(j));
    grad[j] = grad_mean.template load<S::kRegular>(W::column(j));
  }
  const auto pull = pulls.on(side);
  W::each([&](int j, int e) {
    k[j][e] += pull.on_mean * grad[j][e] - pull.slope * mine[j][e];
    if (pull.compares()) k[j][e] += pull.on_gap * (mine[j][e] - theirs[j][e]);
  });
}

template <class S>
__global__ void __launch_bounds__(WholeRows<S>::kMostThreads)
    normalised_gradients(const __grid_constant__ TokenTermsBackward a, const __grid_constant__ ChunkPlan plan) {
  using W = WholeRows<S>;
  using Real = typename S::Real;
  const Chunk chunk = plan.chunks[blockIdx.x];
  const ChunkRows rows(a, chunk, shared_memory<typename PairSums<Real>::Memory>().rows);
  PairSums<Real> over_block;
#pragma unroll 1
  for (int role = 0; role < RoleRows::roles(a, rows); ++role) {
    RoleRows own(a, chunk, rows, role);
    if (!(own.real | own.padding)) continue;
    const auto from = W::columns(tokens_of(role, a), chunk), to = from.within(own.gradient, chunk);
#pragma unroll 1
    while (own.padding) {
      const int row = take_row(own.padding);
#pragma unroll
      for (int j = 0; j < W::kPacks; ++j) to.store(row, j, {});
    }
    if (!own.real) continue;
    RowPairs<S> pair(from, own.real);
    const Pulls<Real> pulls(a, chunk.sample);

    typename W::Row k{};
    Real slope = 0, total = 0;
#pragma unroll 1
    for (int side = role == kText ? kText : kVisual; side < (role == kVisual ? kText : kModalities); ++side) {
      add_intercepts<S>(a, chunk.sample, side, pulls, k);
      slope += pulls.on(side).slope;
    }
    const Real inverse_width = 1 / static_cast<Real>(own.gradient.width);
    W::each([&](int j, int e) { total += k[j][e]; });
    const Real mean_k = over_block(total) * inverse_width;
    W::each([&](int j, int e) { k[j][e] -= mean_k; });

#pragma unroll 1
    while (pair.next()) {
      Real product;
      const auto norm = pair.template measure<true>(over_block, inverse_width, k, product);
      const Real on_x = norm.along(slope, product * inverse_width);
      const auto on_k = from_both_halves(norm.inverse_std), along = from_both_halves(on_x);
      const auto base = from_both_halves(-norm.remainder * on_x);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (r > 0 && pair.row[r] < 0) continue;
        auto& x = pair.x[r];
        W::each([&](int j, int e) { x[j][e] = fma(k[j][e], on_k[r], fma(x[j][e], along[r], base[r])); });
#pragma unroll
        for (int j = 0; j < W::kPacks; ++j) to.store(pair.row[r], j, x[j]);
      }
    }
  }
}

}  // namespace cib::cuda
