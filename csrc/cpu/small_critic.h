// The critic for at most kTile rows, where packing (cpu/critic.h) and handing packed rows from core to core would take
// longer than the arithmetic. Each direction is one round of tasks that read the inputs as they are. Forward, a task
// takes a few rows of scores, in the literal form. Backward, it takes vectors of hidden units through all pairs.
#pragma once

#include "cpu/critic.h"

namespace cib::CIB_ISA {
namespace {

template <class T>
class SmallCritic {
  using V = Vec<T>;
  static constexpr int kAcross = kVectorBytes == 64 ? 4 : 2;  // rows of b in registers

 public:
  static constexpr int kDown = 4;  // rows of a in registers

  template <class Args>
  SmallCritic(const Args& args, Rows rows)
      : a_(args.a), b_(args.b), weight_(args.weight), rows_(rows), hidden_(args.a.width) {
    bias_ = Matrix<T>(args.bias).load(0, 0, 1)[0];
  }

  double work() const { return double(rows_.count) * rows_.count * hidden_ / 4; }

  // Writes kDown rows of scores from row `first` on, kTile apart. Rows and columns past the end repeat the last.
  void score(int64_t first, T* out) const {
    const auto real = [&](int64_t i) { return rows_[std::min(i, rows_.count - 1)]; };
    const Matrix<T> from_a = a_, from_b = b_, weight = weight_;
    for (int64_t j = 0; j < rows_.count; j += kAcross) {
      int64_t row_a[kDown], row_b[kAcross];
      for (int r = 0; r < kDown; ++r) row_a[r] = real(first + r);
      for (int c = 0; c < kAcross; ++c) row_b[c] = real(j + c);
      V sums[kDown][kAcross] = {};
      for_vectors<T>(0, hidden_, [&](int64_t h, auto lanes) CIB_LAMBDA {
        const V w = weight.reload(0, h, lanes);
        V b[kAcross];
#pragma GCC unroll 4
        for (int c = 0; c < kAcross; ++c) b[c] = from_b.reload(row_b[c], h, lanes);
#pragma GCC unroll 4
        for (int r = 0; r < kDown; ++r) {
          const V a = from_a.reload(row_a[r], h, lanes);
#pragma GCC unroll 4
          for (int c = 0; c < kAcross; ++c) sums[r][c] += w * larger(V{}, a + b[c]);
        }
      });
#pragma GCC unroll 4
      for (int r = 0; r < kDown; ++r) {
#pragma GCC unroll 4
        for (int c = 0; c < kAcross; ++c) out[r * kTile + j + c] = T(sum_lanes(sums[r][c]) + bias_);
      }
    }
  }

  // Writes `scale` times the gradients. `slopes` is dS, with rows kTile apart and zeros up to a multiple of kDown rows.
  template <class Args>
  void store_gradients(const Args& args, const Context& context, const T* slopes, T scale) const {
    const Matrix<T> grad_a(args.grad_a), grad_b(args.grad_b), grad_weight(args.grad_weight);
    const int64_t n = rows_.count;
    clear_other_rows(grad_a, rows_, args.a.rows);
    clear_other_rows(grad_b, rows_, args.b.rows);
    const auto run = [&](int64_t h, auto lanes) CIB_LAMBDA {
      Unit unit;
      for (int64_t i = 0; i < round_up(n, kDown); ++i) {
        unit.a[i] = a_.reload(rows_[std::min(i, n - 1)], h, lanes);
        unit.minus_b[i] = -b_.reload(rows_[std::min(i, n - 1)], h, lanes);
      }
      unit.sum(slopes, n);
      const V weight = scale * weight_.reload(0, h, lanes);
      for (int64_t i = 0; i < n; ++i) {
        grad_a.store(rows_[i], h, lanes, weight * unit.u[i]);
        grad_b.store(rows_[i], h, lanes, weight * unit.v[i]);
      }
      grad_weight.store(0, h, lanes, scale * unit.weight_gradient(slopes, n));
    };
    parallel_for(context, ceil_div(hidden_, kCellUnits), work(), [&](int64_t task, int) {
      for_vectors<T>(task * kCellUnits, std::min(hidden_, (task + 1) * kCellUnits), run);
    });
    Doubles bias{};
    for (int64_t i = 0; i < n; ++i)
      for (int64_t j = 0; j < n; j += kLanes<T>) bias += widen(read<V>(slopes + i * kTile + j));
    Matrix<T>(args.grad_bias).store(0, 0, 1, splat(T(scale * sum_lanes(bias))));
  }

 private:
  // A vector of hidden units in every row, and its U and V (see Gradients).
  struct Unit {
    V a[kTile], minus_b[kTile], u[kTile], v[kTile];

    void sum(const T* slopes, int64_t n) {
      std::fill_n(v, n, V{});
      for (int64_t first = 0; first < n; first += kDown) {
        V row_sums[kDown] = {};
        for (int64_t j = 0; j < n; ++j) {
          V column = v[j];
#pragma GCC unroll 4
          for (int r = 0; r < kDown; ++r)
            add_if_active(a[first + r], minus_b[j], splat(slopes[(first + r) * kTile + j]), row_sums[r], column);
          v[j] = column;
        }
        std::copy_n(row_sums, kDown, u + first);
      }
    }

    // By the shortcut of cpu/critic.h, under the same limit.
    V weight_gradient(const T* slopes, int64_t n) const {
      V of_a{}, of_b{}, largest{};
      for (int64_t i = 0; i < n; ++i) {
        of_a += (a[i] - minus_b[0]) * u[i];
        of_b += (minus_b[0] - minus_b[i]) * v[i];
        largest = larger(largest, magnitude(minus_b[0] - minus_b[i]));
      }
      if (max_lane(largest) <= kLargestShifted && std::isfinite(sum_lanes(of_a + of_b))) return of_a + of_b;
      V total{};
      for (int64_t i = 0; i < n; ++i) {
        V row{};
        for (int64_t j = 0; j < n; ++j) row += slopes[i * kTile + j] * larger(V{}, a[i] - minus_b[j]);
        total += row;
      }
      return total;
    }
  };

  static constexpr int64_t kCellUnits = 64;  // of one task: whole cache lines of any dtype

  const Matrix<T> a_, b_, weight_;
  const Rows rows_;
  const int64_t hidden_;
  T bias_;
};

}  // namespace
}  // namespace cib::CIB_ISA
