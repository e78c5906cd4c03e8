// The critic's score matrix (cpu/critic.h). Forward, a task takes a tile of scores.
#include "cpu/critic.h"

namespace cib::CIB_ISA {

void scores_forward(const ScoresForward& args, const Context& context) {
  with_real_type(args.a, [&](auto zero) {
    using T = decltype(zero);
    const int64_t n = args.a.rows, m = args.b.rows, across = ceil_div(m, kTile);
    const RealRows rows_a(args.a, Tensor{}), rows_b(args.b, Tensor{});
    const Critic<T> critic(args, context, rows_a[0], rows_b[0]);
    const Scorer<T> scorer(critic, context);
    parallel_for(context, ceil_div(n, kBlock) * across, critic.work(), [&](int64_t task, int) {
      const int64_t i = task / across * kBlock, j = task % across * kTile;
      const int64_t rows = std::min(kBlock, n - i), columns = std::min(kTile, m - j);
      alignas(64) T tile[kBlock * kTile];
      scorer.tile(i, rows, j, round_up(columns, kBlock), tile, kTile);
      for (int64_t r = 0; r < rows; ++r)
        std::copy_n(tile + r * kTile, columns, elements<T>(args.scores) + (i + r) * m + j);
    });
  });
}

void scores_backward(const ScoresBackward& args, const Context& context) {
  with_real_type(args.a, [&](auto zero) {
    using T = decltype(zero);
    const RealRows rows_a(args.a, Tensor{}), rows_b(args.b, Tensor{});
    const Critic<T> critic(args, context, rows_a[0], rows_b[0]);
    const Gradients<T> gradients(critic, context, [&](int64_t i, int64_t rows, int64_t j, int64_t columns, T* tile) {
      for (int64_t r = 0; r < rows; ++r)
        std::copy_n(elements<T>(args.grad_scores) + (i + r) * args.grad_scores.row_stride + j, columns,
                    tile + r * kTile);
    });
    gradients.store(args, context, T(1));
  });
}

}  // namespace cib::CIB_ISA
