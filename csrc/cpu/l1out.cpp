// L1Out: mean_i [l_ii - logsumexp_{j != i} l_ij] + log(n - 1), with l_ij = log q_j(t_i) from direct differences.
// Its derivative by l is C / n: 1 on the diagonal, minus the softmax elsewhere. `weights` keeps C for the real rows.
// Forward, a task takes a block of rows i against every j. Backward, a task takes a strip of features through all
// pairs of a group, so it owns its part of all three gradients.
#include "cpu/groups.h"

namespace cib::CIB_ISA {
namespace {

constexpr int64_t kBlockRows = 64;
constexpr int kTileI = 4, kTileJ = kVectorBytes == 64 ? 4 : 2;  // pairs in registers

template <class Args>
const Tensor& mu_of(const Args& args) {
  return args.mu.present() ? args.mu : args.t;
}

// Rows of C, a block at a time.
template <class T>
class Coefficients {
  using V = Vec<T>;

 public:
  template <class Args>
  Coefficients(const Args& args, const Context& context)
      : t_(args.t),
        mu_(mu_of(args)),
        logvar_(args.logvar),
        vectors_(ceil_div(t_.width, kLanes<T>)),
        pitch_(round_up(t_.rows, kLanes<float>)),
        packed_((kBlockRows + 2 * kTileJ) * vectors_, context.threads),
        log_q_(kBlockRows * pitch_, context.threads) {}

  // Calls use(i, logsumexp, l_ii - logsumexp) for each row of the block from `first` on, and writes row i of C to
  // out + (i - first) * out_pitch, unless `out` is null.
  template <class Use>
  void block(int64_t group, Rows rows, int64_t first, int thread, T* out, int64_t out_pitch, Use use) const {
    const Rows own = rows.slice(first, kBlockRows);
    logvar_.present() ? log_densities<false>(group, own, rows, thread) : log_densities<true>(group, own, rows, thread);
    for (int64_t r = 0; r < own.count; ++r) {
      double* l = log_q_.get(thread) + r * pitch_;
      const double matched = std::exchange(l[first + r], -kInfinity<double>);
      std::fill(l + rows.count, l + round_up(rows.count, kLanes<T>), -kInfinity<double>);
      double top = *std::max_element(l, l + rows.count);
      if (!std::isfinite(top)) top = 0;
      T* const row = out ? out + r * out_pitch : nullptr;
      Doubles sums{};
      for_vectors<T>(0, rows.count, [&](int64_t j, auto lanes) CIB_LAMBDA {
        V below_top;
        for (int lane = 0; lane < kLanes<T>; ++lane) below_top[lane] = T(l[j + lane] - top);
        const V weight = exponential(below_top);
        sums += widen(weight);
        if (row) write(row + j, weight, lanes, sizeof(T));
      });
      const double sum = sum_lanes(sums), logsumexp = top + std::log(sum);
      use(first + r, logsumexp, matched - logsumexp);
      if (!row) continue;
      for (int64_t j = 0; j < rows.count; ++j) row[j] *= T(-1 / sum);
      row[first + r] = 1;
    }
  }

 private:
  template <bool Unit>
  void log_densities(int64_t group, Rows own, Rows all, int thread) const {
    const Matrix<T> t(t_, group), mu(mu_, group), logvar(logvar_, group);
    V *const packed_j = packed_.get(thread), *const packed_t = packed_j + 2 * kTileJ * vectors_;
    // Tiles are filled up by repeating the last row.
    for (int64_t i = 0; i < round_up(own.count, kTileI); ++i) {
      const int64_t row = own[std::min(i, own.count - 1)];
      V* to = packed_t + i / kTileI * kTileI * vectors_ + i % kTileI;
      for_vectors<T>(0, t_.width, [&](int64_t d, auto lanes) CIB_LAMBDA { *to = t.load(row, d, lanes), to += kTileI; });
    }
    for (int64_t j = 0; j < all.count; j += kTileJ) {
      double log_dets[kTileJ];
      for (int c = 0; c < kTileJ; ++c) {
        const int64_t row = all[std::min(j + c, all.count - 1)];
        V* to = packed_j + c;
        Doubles log_det{};
        for_vectors<T>(0, t_.width, [&](int64_t d, auto lanes) CIB_LAMBDA {
          *to = mu.load(row, d, lanes);
          if constexpr (!Unit) {
            const V x = logvar.load(row, d, lanes);
            to[kTileJ] = exponential(-x);
            log_det += widen(x);
          }
          to += 2 * kTileJ;
        });
        log_dets[c] = sum_lanes(log_det);
      }
      for (int64_t i = 0; i < own.count; i += kTileI)
        tile<Unit>(packed_t + i * vectors_, packed_j, log_dets, log_q_.get(thread) + i * pitch_ + j);
    }
  }

  // A softmax needs l to 1e-5 where l is in the thousands, so float sums move to float64 every few terms.
  template <bool Unit>
  void tile(const V* t, const V* mu_w, const double* log_dets, double* out) const {
    constexpr int64_t kTermsPerSum = 16;
    Doubles totals[kTileI][kTileJ] = {};
    for (int64_t first = 0; first < vectors_; first += kTermsPerSum) {
      V sums[kTileI][kTileJ] = {};
      for (int64_t left = std::min(kTermsPerSum, vectors_ - first); left > 0; --left, t += kTileI, mu_w += 2 * kTileJ) {
#pragma GCC unroll 4
        for (int c = 0; c < kTileJ; ++c) {
#pragma GCC unroll 4
          for (int r = 0; r < kTileI; ++r) {
            const V difference = t[r] - mu_w[c];
            sums[r][c] += (Unit ? difference : difference * mu_w[kTileJ + c]) * difference;
          }
        }
      }
#pragma GCC unroll 16
      for (int at = 0; at < kTileI * kTileJ; ++at)
        totals[at / kTileJ][at % kTileJ] += widen(sums[at / kTileJ][at % kTileJ]);
    }
    for (int r = 0; r < kTileI; ++r)
      for (int c = 0; c < kTileJ; ++c) out[r * pitch_ + c] = -0.5 * (sum_lanes(totals[r][c]) + log_dets[c]);
  }

  const Tensor &t_, &mu_, &logvar_;
  int64_t vectors_, pitch_;
  Scratch<V> packed_;
  Scratch<double> log_q_;
};

// The gradients of one strip of a group, in `memory` laid out [vector][row]:
// t_i gets -sum_j C_ij w_j x, mu_j gets w_j sum_i C_ij x, logvar_j gets sum_i C_ij (w_j x^2 - 1) / 2; x = t_i - mu_j.
template <class T>
class StripGradients {
  using V = Vec<T>;

 public:
  struct Slot {
    V t, mu, w, sum_t, sum_mu, sum_logvar;
  };

  StripGradients(const L1OutBackward& args, Strip<T> strip, Rows rows, Slot* memory)
      : args_(args), strip_(strip), rows_(rows), slots_(memory) {}

  void load() const {
    const Matrix<T> t(args_.t, strip_.group), mu(mu_of(args_), strip_.group), logvar(args_.logvar, strip_.group);
    const bool unit = !args_.logvar.present();
    for (int64_t i = 0; i < rows_.count; ++i) {
      const int64_t row = rows_[i];
      strip_.each([&](int64_t k, int64_t d, auto lanes) CIB_LAMBDA {
        const V w = unit ? splat(T(1)) : exponential(-logvar.load(row, d, lanes));
        slots_[k * rows_.count + i] = {t.load(row, d, lanes), mu.load(row, d, lanes), w, V{}, V{}, V{}};
      });
    }
  }

  // Takes in rows [first, first + count) of C.
  void add(const T* c, int64_t pitch, int64_t first, int64_t count) const {
    for (int64_t i = 0; i < count; i += kBlockRows) {
      const int64_t rows = std::min(kBlockRows, count - i);
      int64_t j = 0;
      for (; j + kTileJ <= rows_.count; j += kTileJ) columns<kTileJ>(c + i * pitch + j, pitch, first + i, rows, j);
      for (; j < rows_.count; ++j) columns<1>(c + i * pitch + j, pitch, first + i, rows, j);
    }
  }

  void store() const {
    const int64_t group = strip_.group;
    const Matrix<T> grad_t(args_.grad_t, group), grad_mu(args_.grad_mu, group), grad_logvar(args_.grad_logvar, group);
    const T scale = element<T>(args_.grad_value, group) * element<T>(args_.scale, group);
    const bool has_mu = args_.mu.present();
    for (int64_t i = 0; i < rows_.count; ++i) {
      const int64_t row = rows_[i];
      strip_.each([&](int64_t k, int64_t d, auto lanes) CIB_LAMBDA {
        const Slot& slot = slots_[k * rows_.count + i];
        const V for_mu = slot.w * slot.sum_mu;
        grad_t.store(row, d, lanes, scale * (has_mu ? -slot.sum_t : for_mu - slot.sum_t));
        grad_mu.store(row, d, lanes, scale * for_mu);
        grad_logvar.store(row, d, lanes, scale / 2 * slot.sum_logvar);
      });
    }
  }

 private:
  template <int Columns>
  void columns(const T* c, int64_t pitch, int64_t first, int64_t rows, int64_t j) const {
    T column_sums[Columns] = {};
    for (int64_t i = 0; i < rows; ++i)
      for (int s = 0; s < Columns; ++s) column_sums[s] += c[i * pitch + s];
    for (int64_t k = 0; k < ceil_div(strip_.end - strip_.begin, kLanes<T>); ++k) {
      Slot *const from = slots_ + k * rows_.count + first, *const to = slots_ + k * rows_.count + j;
      V mu[Columns], w[Columns], sum_mu[Columns] = {}, sum_square[Columns] = {};
#pragma GCC unroll 4
      for (int s = 0; s < Columns; ++s) mu[s] = to[s].mu, w[s] = to[s].w;
      for (int64_t i = 0; i < rows; ++i) {
        V sum_t = from[i].sum_t;
#pragma GCC unroll 4
        for (int s = 0; s < Columns; ++s) {
          const V x = from[i].t - mu[s], weighted = c[i * pitch + s] * x;
          sum_t += weighted * w[s];
          sum_mu[s] += weighted;
          sum_square[s] += weighted * x;
        }
        from[i].sum_t = sum_t;
      }
#pragma GCC unroll 4
      for (int s = 0; s < Columns; ++s)
        to[s].sum_mu += sum_mu[s], to[s].sum_logvar += w[s] * sum_square[s] - column_sums[s];
    }
  }

  const L1OutBackward& args_;
  Strip<T> strip_;
  Rows rows_;
  Slot* slots_;
};

template <class T>
void forward(const L1OutForward& args, const Context& context) {
  const int64_t groups = args.t.groups, all = args.t.rows, blocks = ceil_div(all, kBlockRows);
  const RealRows real(args.t, args.mask);
  const Coefficients<T> coefficients(args, context);
  Totals totals(groups, blocks);
  parallel_for(context, groups * blocks, element_count(args.t) * all, [&](int64_t task, int thread) {
    const int64_t group = task / blocks, first = task % blocks * kBlockRows, count = std::min(kBlockRows, all - first);
    const Rows rows = real.compared(group);
    double* stats = elements<double>(args.stats) + group * all;
    T* kept = args.weights.present() ? elements<T>(args.weights) + (group * all + first) * all : nullptr;
    std::fill_n(stats + first, count, 0.0);
    if (kept) std::fill_n(kept, count * all, T(0));
    if (first >= rows.count) return;
    const double log_others = std::log(rows.count - 1);
    coefficients.block(group, rows, first, thread, kept, all, [&](int64_t i, double logsumexp, double gap) {
      stats[i] = logsumexp;
      totals.cell(group, task % blocks) += (gap + log_others) / rows.count;
    });
  });
  totals.finish<T>(args, real, 2);
}

template <class T>
void backward(const L1OutBackward& args, const Context& context) {
  using Slot = typename StripGradients<T>::Slot;
  const int64_t groups = args.t.groups, all = args.t.rows, features = args.t.width;
  const int64_t vectors = all <= kBlockRows ? 16 : 2, width = vectors * kLanes<T>, strips = ceil_div(features, width);
  const double work = double(all) * all * features;
  const RealRows real(args.t, args.mask);
  const auto strip = [&](int64_t group, int64_t index, Slot* memory) {
    const Strip<T> range{group, index * width, std::min(features, (index + 1) * width)};
    return StripGradients<T>(args, range, real.compared(group), memory);
  };
  parallel_for(context, groups, element_count(args.t), [&](int64_t group, int) {
    for (const Tensor* gradient : {&args.grad_t, &args.grad_mu, &args.grad_logvar})
      clear_other_rows(Matrix<T>(*gradient, group), real.compared(group), all);
  });

  if (args.weights.present()) {
    const Scratch<Slot> memory(vectors * all, context.threads);
    return parallel_for(context, groups * strips, groups * work, [&](int64_t task, int thread) {
      const int64_t group = task / strips;
      const auto gradients = strip(group, task % strips, memory.get(thread));
      gradients.load();
      gradients.add(elements<T>(args.weights) + group * all * all, all, 0, real.compared(group).count);
      gradients.store();
    });
  }

  // C was too large to keep: recompute it a panel of rows at a time.
  const int64_t panel_rows = kBlockRows * context.threads;
  const Coefficients<T> coefficients(args, context);
  const Scratch<Slot> memory(vectors * all, strips);
  const Scratch<T> panel(panel_rows * all);
  for (int64_t group = 0; group < groups; ++group) {
    const Rows rows = real.compared(group);
    for (int64_t first = 0; first < rows.count; first += panel_rows) {
      const int64_t count = std::min(panel_rows, rows.count - first);
      parallel_for(context, ceil_div(count, kBlockRows), work, [&](int64_t block, int thread) {
        const int64_t i = block * kBlockRows;
        coefficients.block(group, rows, first + i, thread, panel.get() + i * all, all, [](int64_t, double, double) {});
      });
      parallel_for(context, strips, work, [&](int64_t index, int) {
        const auto gradients = strip(group, index, memory.get(index));
        if (first == 0) gradients.load();
        gradients.add(panel.get(), all, first, count);
        if (first + count == rows.count) gradients.store();
      });
    }
  }
}

}  // namespace

void l1out_forward(const L1OutForward& args, const Context& context) {
  with_real_type(args.t, [&](auto zero) { forward<decltype(zero)>(args, context); });
}

void l1out_backward(const L1OutBackward& args, const Context& context) {
  with_real_type(args.t, [&](auto zero) { backward<decltype(zero)>(args, context); });
}

}  // namespace cib::CIB_ISA
