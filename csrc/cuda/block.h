// What the threads of a block do together: shared memory, ballots and reductions, all in a fixed order.
#pragma once

#include <cuda_runtime.h>
#include <math.h>

#include "common/gaussian.h"
#include "common/kernels.h"

#define CIB_DEVICE __device__ __forceinline__

// Every kernel lays one struct over this, and its launcher asks for that struct's size.
extern __shared__ uint4 cib_shared_memory[];

namespace cib::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

template <class T>
CIB_DEVICE T& shared_memory() {
  static_assert(sizeof(T) <= 48 * 1024, "more shared memory needs an opt-in, and sm_75 has little more");
  return *reinterpret_cast<T*>(cib_shared_memory);
}

CIB_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
CIB_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarp); }
CIB_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / kWarp); }

// Keeps the compiler from putting off the computation of `x`, or repeating it wherever `x` is used.
CIB_DEVICE void compute_here([[maybe_unused]] float& x) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+f"(x));
#endif
}

CIB_DEVICE void compute_here([[maybe_unused]] char*& x) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(x));
#endif
}

// Takes the block's number apart, fastest axis first.
class BlockIndex {
 public:
  CIB_DEVICE int64_t next(int64_t extent) {
    const unsigned index = rest_ % static_cast<unsigned>(extent);
    rest_ /= static_cast<unsigned>(extent);
    return index;
  }
  CIB_DEVICE int64_t last() const { return rest_; }

 private:
  unsigned rest_ = blockIdx.x;
};

// Over each run of `Lanes` neighbouring lanes. All of them get the same bits.
template <int Lanes = kWarp, class T>
CIB_DEVICE T warp_sum(T x) {
#pragma unroll
  for (int step = Lanes / 2; step > 0; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

// Drops NaN, which must reach the result by another way.
template <class T>
CIB_DEVICE T warp_max(T x) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) x = fmax(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

CIB_DEVICE int warp_count() { return static_cast<int>(blockDim.x / kWarp); }

// Shared memory for reductions of N numbers over a block. Every thread must call, and gets the results.
// One warp finishes them for all, because a consumer card has few float64 units.
template <class T, int N = 1>
struct BlockReduce {
  using Values = Array<T, N>;

  CIB_DEVICE Values sums(Values x) {
    return reduce(x, 0, [](T y) { return warp_sum(y); });
  }
  CIB_DEVICE T sum(T x) { return sums({{x}})[0]; }
  CIB_DEVICE T max(T x) {
    return reduce({{x}}, -INFINITY, [](T y) { return warp_max(y); })[0];
  }

 private:
  template <class F>
  CIB_DEVICE Values reduce(Values x, T neutral, F over_warp) {
#pragma unroll
    for (int k = 0; k < N; ++k) x[k] = over_warp(x[k]);
    if (warp_count() == 1) return x;
    if (lane_index() == 0) of_warp_[warp_index()] = x;
    __syncthreads();
    if (warp_index() == 0) {
#pragma unroll
      for (int k = 0; k < N; ++k) x[k] = over_warp(lane_index() < warp_count() ? of_warp_[lane_index()][k] : neutral);
      if (lane_index() == 0) result_ = x;
    }
    __syncthreads();
    return result_;
  }

  Values of_warp_[kWarp], result_;
};

// A block, as the code in common/ sees it. Every thread must make the same calls. It lives in shared memory.
class Team {
 public:
  CIB_DEVICE int index() const { return thread_index(); }
  CIB_DEVICE int size() const { return static_cast<int>(blockDim.x); }
  CIB_DEVICE double sum(double x) { return reals_.sum(x); }
  CIB_DEVICE double max(double x) { return reals_.max(x); }

  // The largest x of the threads before this one, or -1. No x is below that.
  CIB_DEVICE int64_t max_before(int64_t x) {
    int64_t before = -1;
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
      const int64_t other = __shfl_xor_sync(kAllLanes, x, step);
      if (lane_index() & step) before = most(before, other);
      x = most(x, other);
    }
    share(Array<int64_t, 1>{{x}});
    for (int warp = 0; warp < warp_index(); ++warp) before = most(before, of_warp_[warp][0]);
    return before;
  }

  template <int N>
  CIB_DEVICE Array<int64_t, N> minima(Array<int64_t, N> x) {
    const auto join = [&](auto other) {
#pragma unroll
      for (int k = 0; k < N; ++k) x[k] = least(x[k], other(k));
    };
    const auto over_warp = [&] {
#pragma unroll 1
      for (int step = 1; step < kWarp; step *= 2) join([&](int k) { return __shfl_xor_sync(kAllLanes, x[k], step); });
    };
    over_warp();
    share(x);
    join([&](int k) { return of_warp_[least(lane_index(), warp_count() - 1)][k]; });
    over_warp();
    return x;
  }

 private:
  template <int N>
  CIB_DEVICE void share(const Array<int64_t, N>& x) {
    static_assert(N <= kMostValues);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (lane_index() == 0) of_warp_[warp_index()][k] = x[k];
    }
    __syncthreads();
  }

  static constexpr int kMostValues = 8;
  BlockReduce<double> reals_;
  int64_t of_warp_[kWarp][kMostValues];
};

// Bit k says whether row first + k is real and before `end`. The whole warp must call.
CIB_DEVICE unsigned real_rows(const Tensor& mask, int64_t group, int64_t first, int64_t end) {
  const int64_t row = first + lane_index();
  return __ballot_sync(kAllLanes, row < end && is_real(mask, group, row));
}

CIB_DEVICE bool has_bit(unsigned bits, int k) { return (bits >> k) & 1; }

// A warp walks row i of a pair matrix: f(j, entry, whether j is a real row other than i).
template <class T, class F>
CIB_DEVICE void walk_row(const T* entries, int64_t count, const Tensor& mask, int64_t group, int64_t i, F f) {
  constexpr int kInFlight = 4;
#pragma unroll 1
  for (int64_t first = lane_index(); first < count; first += kInFlight * kWarp) {
    T entry[kInFlight];
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) entry[u] = entries[least(first + u * kWarp, count - 1)];
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      const int64_t j = first + u * kWarp;
      if (j < count) f(j, entry[u], j != i && is_real(mask, group, j));
    }
  }
}

}  // namespace cib::cuda
