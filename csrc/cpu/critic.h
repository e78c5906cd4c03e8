// The critic's scores S_ij = sum_h weight_h relu(a_ih + b_jh) + bias, and their backward pass, in register tiles.
//
// Two shortcuts save a third of the arithmetic: relu(a + b) = max(a, -b) + b, and grad_weight = sum a U + sum b V.
// They cancel when b is large, so they work on a + k and b - k, with k the first row of b. Where that leaves b large,
// or anything is not finite, the literal forms run instead.
#pragma once

#include <cmath>

#include "cpu/parallel.h"
#include "cpu/tensor.h"

namespace cib::CIB_ISA {
namespace {

constexpr int kTileRows = kVectorBytes == 64 ? 8 : 4;  // rows of a in registers
constexpr int64_t kBlock = 32;                         // rows are padded to a multiple of this
constexpr int64_t kTile = 2 * kBlock;                  // the backward pass takes kTile x kTile scores at a time
constexpr float kLargestShifted = 256;                 // of b - k, for the shortcuts

// Rows as vectors of T, laid out [vector of hidden units][row] and padded with zeros.
template <class T>
struct Packed {
  int64_t rows, vectors;
  Scratch<Vec<T>> memory;

  Packed(int64_t real_rows, int64_t hidden)
      : rows(round_up(real_rows, kBlock)), vectors(ceil_div(hidden, kLanes<T>)), memory((rows + 1) * vectors) {}

  // The odd pitch keeps one row's vectors out of a single cache set.
  Vec<T>* operator[](int64_t vector) const { return memory.get() + vector * (rows + 1); }
};

// The real rows of a and of -b, and the weights.
template <class T>
struct Critic {
  using V = Vec<T>;
  Rows rows_a, rows_b;
  int64_t hidden;
  Packed<T> a, minus_b;
  Scratch<V> weights;
  Scratch<T> linear;  // sum_h weight_h (b_jh - k_h)
  T bias;
  bool shortcuts;

  template <class Args>
  Critic(const Args& args, const Context& context, Rows real_a, Rows real_b)
      : rows_a(real_a),
        rows_b(real_b),
        hidden(args.a.width),
        a(rows_a.count, hidden),
        minus_b(rows_b.count, hidden),
        weights(a.vectors),
        linear(minus_b.rows),
        bias(Matrix<T>(args.bias).load(0, 0, 1)[0]) {
    const Matrix<T> weight(args.weight), from_a(args.a), from_b(args.b);
    for_vectors<T>(0, hidden, [&](int64_t h, auto lanes) { weights.get()[h / kLanes<T>] = weight.load(0, h, lanes); });
    const int64_t blocks_a = a.rows / kBlock, blocks = blocks_a + minus_b.rows / kBlock;
    std::vector<char> safe(blocks);
    parallel_for(context, blocks, double(blocks) * kBlock * hidden, [&](int64_t block, int) {
      safe[block] = block < blocks_a ? pack_a(from_a, block * kBlock) : pack_b(from_b, (block - blocks_a) * kBlock);
    });
    shortcuts = std::all_of(safe.begin(), safe.end(), [](char block) { return block; });
  }

  double work() const { return double(rows_a.count) * rows_b.count * hidden / 4; }
  V minus_k(int64_t vector) const { return shortcuts && rows_b.count ? minus_b[vector][0] : V{}; }

 private:
  static void clear_row(const Packed<T>& x, int64_t row) {
    for (int64_t v = 0; v < x.vectors; ++v) x[v][row] = V{};
  }

  bool pack_a(const Matrix<T> from, int64_t first) {
    V nan_if_not_finite{};
    for (int64_t i = first; i < first + kBlock; ++i) {
      if (i >= rows_a.count) {
        clear_row(a, i);
        continue;
      }
      V row{};
      for_vectors<T>(0, hidden, [&](int64_t h, auto lanes) CIB_LAMBDA {
        row += a[h / kLanes<T>][i] = from.load(rows_a[i], h, lanes);
      });
      nan_if_not_finite += row * 0;
    }
    return sum_lanes(nan_if_not_finite) == 0;
  }

  // The limits keep the shortcuts' extra rounding error in a float32 score below about 5e-6.
  bool pack_b(const Matrix<T> from, int64_t first) {
    bool safe = true;
    V largest{};
    for (int64_t j = first; j < first + kBlock; ++j) {
      V sum{}, squares{};
      if (j >= rows_b.count) {
        clear_row(minus_b, j);
      } else {
        for_vectors<T>(0, hidden, [&](int64_t h, auto lanes) CIB_LAMBDA {
          const V b = from.load(rows_b[j], h, lanes), shifted = b - from.load(rows_b[0], h, lanes);
          const V term = weights.get()[h / kLanes<T>] * shifted;
          minus_b[h / kLanes<T>][j] = -b;
          sum += term;
          squares += term * term;
          largest = larger(largest, magnitude(shifted));
        });
      }
      linear.get()[j] = T(sum_lanes(sum));
      safe &= std::abs(linear.get()[j]) <= 32 && sum_lanes(squares) <= 64;
    }
    return safe && max_lane(largest) <= kLargestShifted;
  }
};

// Scores, with lanes running along j: b is transposed into panels [panel][hidden unit][kPanel columns].
template <class T>
class Scorer {
  using V = Vec<T>;
  static constexpr int kWidth = kLanes<T>, kPanel = 2 * kWidth;

 public:
  Scorer(const Critic<T>& critic, const Context& context)
      : critic_(critic),
        a_(critic.rows_a.count, critic.hidden),
        panels_(2 * kWidth * a_.vectors, critic.minus_b.rows / kPanel) {
    parallel_for(context, a_.vectors, double(a_.rows + critic.minus_b.rows) * critic.hidden, [&](int64_t v, int) {
      const V minus_k = critic.minus_k(v);
      for (int64_t i = 0; i < a_.rows; ++i) a_[v][i] = critic.a[v][i] - minus_k;
      for (int64_t j = 0; j < critic.minus_b.rows; j += kWidth) {
        Array<V, kWidth> square;
        for (int r = 0; r < kWidth; ++r) square[r] = critic.minus_b[v][j + r] - minus_k;
        transpose(square);
        V* to = panels_.get(j / kPanel) + 2 * v * kWidth + j / kWidth % 2;
        for (int h = 0; h < kWidth; ++h) to[2 * h] = square[h];
      }
    });
  }

  // Writes scores [i, i + rows) x [j, j + columns) to `out`, whose rows are `pitch` apart. i, j and columns are
  // multiples of kBlock; rows is rounded up to one of kTileRows.
  void tile(int64_t i, int64_t rows, int64_t j, int64_t columns, T* out, int64_t pitch) const {
    const auto run = critic_.shortcuts ? &Scorer::registers<true> : &Scorer::registers<false>;
    for (int64_t c = 0; c < columns; c += kPanel)
      for (int64_t r = 0; r < rows; r += kTileRows) (this->*run)(i + r, j + c, out + r * pitch + c, pitch);
  }

 private:
  template <bool Shortcut>
  void registers(int64_t i, int64_t j, T* out, int64_t pitch) const {
    V sums[kTileRows][2] = {};
    const V* minus_b = panels_.get(j / kPanel);
    const T* weight = reinterpret_cast<const T*>(critic_.weights.get());
    for (int64_t v = 0; v < a_.vectors; ++v) {
      const T* a = reinterpret_cast<const T*>(a_[v] + i);
#pragma GCC unroll 1
      for (int h = 0; h < kWidth; ++h, minus_b += 2) {
        const V w = splat(*weight++);
#pragma GCC unroll 8
        for (int r = 0; r < kTileRows; ++r) {
          const V x = splat(a[r * kWidth + h]);
          for (int c = 0; c < 2; ++c)
            sums[r][c] += w * (Shortcut ? larger(x, minus_b[c]) : larger(V{}, x - minus_b[c]));
        }
      }
    }
#pragma GCC unroll 2
    for (int c = 0; c < 2; ++c) {
      const V linear = Shortcut ? read<V>(critic_.linear.get() + j + c * kWidth) : V{};
#pragma GCC unroll 8
      for (int r = 0; r < kTileRows; ++r) write(out + r * pitch + c * kWidth, (sums[r][c] + linear) + critic_.bias);
    }
  }

  const Critic<T>& critic_;
  Packed<T> a_;
  Scratch<V> panels_;
};

// Adds `slope` to u and v in the lanes where a + b > 0, or is NaN.
template <class V>
CIB_INLINE void add_if_active(V a, V minus_b, V slope, V& u, V& v) {
  const V active = a <= minus_b ? V{} : slope;
  u += active;
  v += active;
}

#ifdef __AVX512F__
// The adds go to the multiply-add units, which AMD cores would leave idle.
CIB_INLINE void add_if_active(Floats a, Floats minus_b, Floats slope, Floats& u, Floats& v) {
  const __mmask16 active = _mm512_cmp_ps_mask(a, minus_b, _CMP_NLE_UQ);
  u = _mm512_mask3_fmadd_ps(slope, splat(1.0f), u, active);
  v = _mm512_mask3_fmadd_ps(slope, splat(1.0f), v, active);
}
#endif

// With U_ih = sum_j dS_ij [a_ih + b_jh > 0] and V_jh the same sum over i, the gradients of a and b are weight U and
// weight V. Rows and columns are each cut into the same number of slices. In round r, task s takes row slice s and
// column slice s + r, so no two tasks share a row of U or V, and the order of every sum depends on the shape alone.
template <class T>
class Gradients {
  using V = Vec<T>;

 public:
  // fill(i, rows, j, columns, tile) writes dS for those rows and columns to a zeroed tile with pitch kTile.
  template <class Fill>
  Gradients(const Critic<T>& critic, const Context& context, Fill fill)
      : critic_(critic), u_(critic.rows_a.count, critic.hidden), v_(critic.rows_b.count, critic.hidden) {
    const int64_t n = critic.rows_a.count, m = critic.rows_b.count, vectors = u_.vectors;
    while (slices_ < 32 && std::min(n, m) >= slices_ * (slices_ == 1 ? 2 * kBlock : 2 * kTile)) slices_ *= 2;
    weight_sums_.resize(critic.shortcuts ? 0 : slices_ * vectors * kLanes<T>);
    bias_sums_.resize(slices_);
    parallel_for(context, vectors, double(n + m) * critic.hidden, [&](int64_t v, int) {
      std::fill_n(u_[v], u_.rows, V{});
      std::fill_n(v_[v], v_.rows, V{});
    });
    const auto edge = [&](int64_t rows, int64_t slice) {
      return std::min(rows, ceil_div(rows, kBlock) * slice / slices_ * kBlock);
    };
    for (int64_t round = 0; round < slices_; ++round) {
      parallel_for(context, slices_, critic.work() / slices_, [&](int64_t slice, int) {
        const int64_t other = (slice + round) % slices_, end_i = edge(n, slice + 1), end_j = edge(m, other + 1);
        for (int64_t i = edge(n, slice); i < end_i; i += kTile) {
          for (int64_t j = edge(m, other); j < end_j; j += kTile) {
            alignas(64) T tile[kTile * kTile];
            const int64_t rows = std::min(kTile, end_i - i), columns = std::min(kTile, end_j - j);
            std::fill_n(tile, round_up(rows, kTileRows) * kTile, T(0));
            fill(i, rows, j, columns, tile);
            critic.shortcuts ? add<true>(tile, slice, i, rows, j, columns)
                             : add<false>(tile, slice, i, rows, j, columns);
          }
        }
      });
    }
  }

  // Writes `scale` times the gradients. Rows that are not real get zeros.
  template <class Args>
  void store(const Args& args, const Context& context, T scale) const {
    const int64_t hidden = critic_.hidden;
    const double work = double(u_.rows + v_.rows) * hidden;
    const Matrix<T> grad_weight(args.grad_weight);
    store_rows(args.grad_a, critic_.rows_a, u_, context, scale);
    store_rows(args.grad_b, critic_.rows_b, v_, context, scale);
    parallel_for(context, args.grad_weight.present() ? u_.vectors : 0, work, [&](int64_t v, int) {
      for_vectors<T>(v * kLanes<T>, std::min(hidden, (v + 1) * kLanes<T>),
                     [&](int64_t h, auto lanes) { grad_weight.store(0, h, lanes, scale * weight_gradient(v)); });
    });
    double bias = 0;
    for (const double sum : bias_sums_) bias += sum;
    Matrix<T>(args.grad_bias).store(0, 0, 1, splat(T(scale * bias)));
  }

 private:
  template <bool Shortcut>
  void add(const T* tile, int64_t slice, int64_t i, int64_t rows, int64_t j, int64_t columns) {
    Doubles bias{};
    for (int64_t at = 0; at < rows * kTile; at += kLanes<T>) bias += widen(read<V>(tile + at));
    bias_sums_[slice] += sum_lanes(bias);
    for (int64_t v = 0; v < u_.vectors; ++v) {
      const V* minus_b = critic_.minus_b[v] + j;
      V column_sums[kTile], weight_sum{};
      std::fill_n(column_sums, columns, V{});
      for (int64_t first = 0; first < rows; first += kTileRows) {
        V a[kTileRows], row_sums[kTileRows] = {}, weight_sums[kTileRows] = {};
#pragma GCC unroll 8
        for (int r = 0; r < kTileRows; ++r) a[r] = critic_.a[v][i + first + r];
        for (int64_t c = 0; c < columns; ++c) {
          V column{};
#pragma GCC unroll 8
          for (int r = 0; r < kTileRows; ++r) {
            const V slope = splat(tile[(first + r) * kTile + c]);
            add_if_active(a[r], minus_b[c], slope, row_sums[r], column);
            if (!Shortcut) weight_sums[r] += slope * larger(V{}, a[r] - minus_b[c]);
          }
          column_sums[c] += column;
        }
#pragma GCC unroll 8
        for (int r = 0; r < kTileRows; ++r) {
          u_[v][i + first + r] += row_sums[r];
          if (!Shortcut && first + r < rows) weight_sum += weight_sums[r];
        }
      }
      for (int64_t c = 0; c < columns; ++c) v_[v][j + c] += column_sums[c];
      if (!Shortcut) add_lanes(weight_sum, &weight_sums_[(slice * u_.vectors + v) * kLanes<T>]);
    }
  }

  static void add_lanes(V x, double* to) {
    for (int lane = 0; lane < kLanes<T>; ++lane) to[lane] += x[lane];
  }

  V weight_gradient(int64_t v) const {
    double total[kLanes<T>] = {};
    if (critic_.shortcuts) {
      const V minus_k = critic_.minus_k(v);
      for (int64_t first = 0; first < std::max(u_.rows, v_.rows); first += kBlock) {
        V sum_a{}, sum_b{};
        for (int64_t i = first; i < std::min(u_.rows, first + kBlock); ++i)
          sum_a += (critic_.a[v][i] - minus_k) * u_[v][i];
        for (int64_t j = first; j < std::min(v_.rows, first + kBlock); ++j)
          sum_b += (minus_k - critic_.minus_b[v][j]) * v_[v][j];
        add_lanes(sum_a + sum_b, total);
      }
    } else {
      for (int64_t slice = 0; slice < slices_; ++slice)
        for (int lane = 0; lane < kLanes<T>; ++lane)
          total[lane] += weight_sums_[(slice * u_.vectors + v) * kLanes<T> + lane];
    }
    V result;
    for (int lane = 0; lane < kLanes<T>; ++lane) result[lane] = T(total[lane]);
    return result;
  }

  void store_rows(const Tensor& gradient, Rows rows, const Packed<T>& sums, const Context& context, T scale) const {
    if (!gradient.present()) return;
    const Matrix<T> to(gradient);
    clear_other_rows(to, rows, gradient.rows);
    parallel_for(context, sums.rows / kBlock, double(rows.count) * critic_.hidden, [&](int64_t block, int) {
      for (int64_t i = block * kBlock; i < std::min(rows.count, (block + 1) * kBlock); ++i) {
        for_vectors<T>(0, critic_.hidden, [&](int64_t h, auto lanes) CIB_LAMBDA {
          to.store(rows[i], h, lanes, scale * critic_.weights.get()[h / kLanes<T>] * sums[h / kLanes<T>][i]);
        });
      }
    });
  }

  const Critic<T>& critic_;
  Packed<T> u_, v_;
  int64_t slices_ = 1;
  std::vector<double> weight_sums_, bias_sums_;  // one part per slice
};

}  // namespace
}  // namespace cib::CIB_ISA
