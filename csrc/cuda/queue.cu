// The rows that the critic scores: the folded means, and the queue (common/queue.h). It is one launch of one block,
// because every column's correction waits for a sum over all columns, and a usual queue is only 200 KB.
#include "common/fitting.h"
#include "common/queue.h"
#include "cuda/block.h"
#include "cuda/launch.h"

namespace cib::cuda {
namespace {

constexpr int kQueueThreads = 768;

struct Columns {
  using V = float;

  template <class Body>
  static CIB_DEVICE void each(int64_t width, Body body) {
#pragma unroll 1
    for (int64_t d = thread_index(); d < width; d += blockDim.x) body(d, 1);
  }
  static CIB_DEVICE float load(const float* from, int) { return *from; }
  static CIB_DEVICE void store(float* to, float x, int) { *to = x; }
  static CIB_DEVICE double total(float x) { return x; }
  static CIB_DEVICE void sync() { __syncthreads(); }
};

CIB_DEVICE void fold_means(const Tensor& means, const Tensor& paired, const Tensor& folded) {
  Columns::each(folded.width, [&](int64_t f, int) {
    const float factor = fold_factor(f, folded.width, means.width);
#pragma unroll 1
    for (int64_t i = 0; i < means.rows; ++i) {
      float sum = 0;
      const int64_t end = is_real(paired, 0, i) ? means.width : 0;
#pragma unroll 4
      for (int64_t d = f; d < end; d += folded.width) sum += __ldg(elements<float>(means) + i * means.width + d);
      elements<float>(folded)[i * folded.width + f] = sum * factor;
    }
  });
}

__global__ void __launch_bounds__(kQueueThreads) rows_for_critic(const __grid_constant__ CriticRows a, QueueRow* rows) {
  const int64_t batch = a.mean_l.rows, width = a.rows_l.width;
  if (a.mean_v.present()) fold_means(a.mean_v, a.paired, a.rows_v);
  fold_means(a.mean_l, a.paired, a.rows_l);
  Columns::each(batch, [&](int64_t i, int) { elements<bool>(a.mask)[i] = is_real(a.paired, 0, i); });
  if (!a.queue.present()) return;

  __syncthreads();
#pragma unroll 1
  for (int64_t j = warp_index(); j < a.rows_l.rows; j += warp_count()) {
    const float* row =
        j < batch ? elements<float>(a.rows_l) + j * width : elements<float>(a.queue) + (j - batch) * width;
    float sum = 0;
#pragma unroll 8
    for (int64_t d = lane_index(); d < width; d += kWarp) sum += row[d] * row[d];
    sum = warp_sum(sum);
    if (lane_index() == 0) rows[j].size = sum;
  }
  __syncthreads();
  exchange_with_queue<Columns>(a, rows, shared_memory<Team>());
}

}  // namespace

void critic_rows(const CriticRows& a, const Context& context) {
  const Launcher launcher(context);
  const auto [rows] = launcher.scratch<QueueRow>(a.queue.present() ? a.rows_l.rows : 0);
  const int64_t warps = std::max<int64_t>(ceil_div(a.rows_l.width, kWarp), 4);
  launcher.launch(rows_for_critic, {1, static_cast<int>(std::min<int64_t>(warps * kWarp, kQueueThreads)), sizeof(Team)},
                  a, rows);
}

}  // namespace cib::cuda
