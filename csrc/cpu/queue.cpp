// The rows that the critic scores: the folded means, and the queue (common/queue.h). It is too little work for threads.
#include "common/queue.h"

#include "common/fitting.h"
#include "cpu/parallel.h"
#include "cpu/tensor.h"

namespace cib::CIB_ISA {
namespace {

struct Columns {
  using V = Floats;

  template <class Body>
  static CIB_INLINE void each(int64_t width, Body body) {
    for_vectors<float>(0, width, body);
  }
  template <class Lanes>
  static CIB_INLINE V load(const float* from, Lanes lanes) {
    return read<V>(from, lanes, sizeof(float));
  }
  template <class Lanes>
  static CIB_INLINE void store(float* to, V x, Lanes lanes) {
    write(to, x, lanes, sizeof(float));
  }
  static CIB_INLINE double total(V x) { return sum_lanes(x); }
  static void sync() {}
};

void fold(const Tensor& means, const Tensor& paired, const Tensor& folded) {
  const int64_t whole = means.width, width = folded.width, longer = whole % width;
  for (int64_t i = 0; i < means.rows; ++i) {
    float* const __restrict to = elements<float>(folded) + i * width;
    std::fill_n(to, width, 0.0f);
    if (!is_real(paired, 0, i)) continue;
    for (int64_t first = 0; first < whole; first += width) {
      const float* from = elements<float>(means) + i * whole + first;
      for (int64_t f = 0; f < std::min(width, whole - first); ++f) to[f] += from[f];
    }
    const float of_longer = fold_factor(0, width, whole), of_others = fold_factor(longer, width, whole);
    for (int64_t f = 0; f < width; ++f) to[f] *= f < longer ? of_longer : of_others;
  }
}

float squared_norm(const float* row, int64_t width) {
  Floats sum{};
  Columns::each(width, [&](int64_t d, auto lanes) CIB_LAMBDA {
    const Floats x = Columns::load(row + d, lanes);
    sum += x * x;
  });
  return float(sum_lanes(sum));
}

}  // namespace

void critic_rows(const CriticRows& args, const Context&) {
  const int64_t batch = args.mean_l.rows, width = args.rows_l.width;
  if (args.mean_v.present()) fold(args.mean_v, args.paired, args.rows_v);
  fold(args.mean_l, args.paired, args.rows_l);
  for (int64_t i = 0; i < batch; ++i) elements<bool>(args.mask)[i] = is_real(args.paired, 0, i);
  if (!args.queue.present()) return;

  const Scratch<QueueRow> rows(args.rows_l.rows);
  for (int64_t j = 0; j < args.rows_l.rows; ++j) {
    const float* from = j < batch ? elements<float>(args.rows_l) : elements<float>(args.queue);
    rows.get()[j].size = squared_norm(from + (j < batch ? j : j - batch) * width, width);
  }
  Alone team;
  exchange_with_queue<Columns>(args, rows.get(), team);
}

}  // namespace cib::CIB_ISA
