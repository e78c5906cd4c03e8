// A critic that fits itself (common/fitting.h). The gradient takes five launches: the first layer, the bound's two, the
// gradient of each row of a and b, and all the Products. The update takes one.
#include "common/fitting.h"
#include "cuda/critic.h"

namespace cib::cuda {
namespace {

constexpr int kLayerWarps = 4, kLayerTile = 4;

// `hidden` has the rows of a, then those of b. A warp takes a tile of rows and units, and its lanes the features.
__global__ void __launch_bounds__(kLayerWarps* kWarp)
    first_layer(const __grid_constant__ CriticGradient a, float* hidden) {
  const int units = static_cast<int>(a.weight_v.rows), tiles_v = static_cast<int>(ceil_div(a.rows_v.rows, kLayerTile));
  BlockIndex index;
  const int unit =
      static_cast<int>(index.next(ceil_div(units, kLayerWarps * kLayerTile)) * kLayerWarps + warp_index()) * kLayerTile;
  const int tile = static_cast<int>(index.last());
  const bool visual = tile < tiles_v;
  const Tensor &x = visual ? a.rows_v : a.rows_l, &weight = visual ? a.weight_v : a.weight_l;
  const int first = (visual ? tile : tile - tiles_v) * kLayerTile, rows = static_cast<int>(x.rows);
  if (unit >= units) return;

  const float *from[kLayerTile], *by[kLayerTile];
#pragma unroll
  for (int k = 0; k < kLayerTile; ++k) {
    from[k] = elements<float>(x) + least(first + k, rows - 1) * x.width;
    by[k] = elements<float>(weight) + least(unit + k, units - 1) * x.width;
  }
  float sum[kLayerTile * kLayerTile] = {};
  const int width = real_rows(a.mask, 0, first, least(first + kLayerTile, rows)) ? static_cast<int>(x.width) : 0;
#pragma unroll 4
  for (int d = lane_index(); d < width; d += kWarp) {
    float own[kLayerTile], w[kLayerTile];
#pragma unroll
    for (int k = 0; k < kLayerTile; ++k) own[k] = __ldg(from[k] + d), w[k] = __ldg(by[k] + d);
#pragma unroll
    for (int k = 0; k < kLayerTile * kLayerTile; ++k) sum[k] = fma(own[k / kLayerTile], w[k % kLayerTile], sum[k]);
  }
  float own = 0;
#pragma unroll
  for (int k = 0; k < kLayerTile * kLayerTile; ++k) sum[k] = warp_sum(sum[k]), own = lane_index() == k ? sum[k] : own;
  const int row = first + lane_index() / kLayerTile, h = unit + lane_index() % kLayerTile;
  if (lane_index() >= kLayerTile * kLayerTile || row >= rows || h >= units) return;
  hidden[((visual ? 0 : a.rows_v.rows) + row) * units + h] = visual ? own + elements<float>(a.bias_v)[h] : own;
}

constexpr int kHiddenThreads = 128;

struct HiddenMemory {
  float slope[kMostFittedRows];
  BlockReduce<float> block;
};

// A block takes a row of a or b and some units. A row of a also leaves its share of the readout's gradient, [H + 1].
__global__ void __launch_bounds__(kHiddenThreads)
    hidden_gradients(const __grid_constant__ CriticGradient a, const __grid_constant__ BoundSlope<float> slope,
                     float* hidden, float* scores, float* gradients, float* shares) {
  auto& memory = shared_memory<HiddenMemory>();
  const int units = static_cast<int>(a.weight_v.rows), n = static_cast<int>(a.rows_v.rows),
            m = static_cast<int>(a.rows_l.rows);
  BlockIndex index;
  const int part = static_cast<int>(index.next(ceil_div(units, kHiddenThreads))), row = static_cast<int>(index.last());
  const bool visual = row < n;
  const int own = visual ? row : row - n, h = part * kHiddenThreads + thread_index();
  const int others = slope.counts() && is_real(a.mask, 0, own) ? (visual ? m : n) : 0;

  float slopes = 0;
#pragma unroll 1
  for (int k = thread_index(); k < others; k += kHiddenThreads) {
    const int i = visual ? own : k, j = visual ? k : own;
    slopes += memory.slope[k] = is_real(a.mask, 0, k) ? slope(scores[i * m + j], i, j) : 0;
  }
  slopes = memory.block.sum(slopes);  // with its barriers
  if (visual && h == 0) shares[row * (units + 1) + units] = slopes;
  if (h >= units) return;

  const float x = __ldg(hidden + int64_t{row} * units + h), *other = hidden + (visual ? int64_t{n} * units : 0) + h;
  float active = 0, of_weight = 0;
#pragma unroll 16
  for (int k = 0; k < others; ++k) {
    const float sum = x + __ldg(other + int64_t{k} * units);
    if (!(sum <= 0)) active += memory.slope[k], of_weight += memory.slope[k] * sum;
  }
  gradients[int64_t{row} * units + h] = active * elements<float>(a.weight)[h];
  if (visual) shares[int64_t{row} * (units + 1) + h] = of_weight;
}

constexpr int kProducts = 6, kProductWarps = 8, kProductRows = kProductWarps;

struct Products {
  Product each[kProducts];
  int64_t unfolded[kProducts];  // the width of `out`, whose features repeat those of the product
  int64_t end[kProducts];       // of its blocks
};

struct ProductMemory {
  float sum[kProductWarps][kProductRows][kWarp];
};

// A block takes some rows and a lane one feature. The warps share the depth, and then each finishes one row.
__global__ void __launch_bounds__(kProductWarps* kWarp)
    write_products(const __grid_constant__ CriticGradient a, const __grid_constant__ Products products,
                   const __grid_constant__ BoundSlope<float> slope) {
  if (blockIdx.x == 0 && thread_index() == 0) GradientLayout(a).write_ending(a, slope.counts());
  int which = 0;
  while (blockIdx.x >= products.end[which]) ++which;
  const Product& p = products.each[which];
  const int own = static_cast<int>(blockIdx.x - (which ? products.end[which - 1] : 0));
  const int width = static_cast<int>(p.width), rows = static_cast<int>(p.rows), strips = (width + kWarp - 1) / kWarp;
  const int f = own % strips * kWarp + lane_index(), first = own / strips * kProductRows;

  float sum[kProductRows] = {};
#pragma unroll 4
  for (int k = warp_index(); k < p.depth; k += kProductWarps) {
    const float x = __ldg(p.right + k * p.right_row + least(f, width - 1)), *left = p.left + k * p.left_step;
#pragma unroll
    for (int r = 0; r < kProductRows; ++r)
      sum[r] = fma(__ldg(left + least(first + r, rows - 1) * p.left_row), x, sum[r]);
  }
  auto& memory = shared_memory<ProductMemory>();
#pragma unroll
  for (int r = 0; r < kProductRows; ++r) memory.sum[warp_index()][r][lane_index()] = sum[r];
  __syncthreads();
  const int row = first + warp_index(), whole = static_cast<int>(products.unfolded[which]);
  if (row >= rows || f >= width) return;
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < kProductWarps; ++warp) total += memory.sum[warp][warp_index()][lane_index()];
  if (whole > width) total *= fold_factor(f, width, whole);
  for (int d = f; d < whole; d += width) p.out[int64_t{row} * whole + d] = total;
}

constexpr int kAdamThreads = 256, kAdamEach = 4;

struct Update {
  Array<Fitted, kFittedWeights> weights;
  int64_t end[kFittedWeights];  // of each weight's blocks
  const float* ending;          // see GradientLayout. The count of steps is read there, since one thread raises `step`.
  int64_t* step;
  float lr;
};

__global__ void __launch_bounds__(kAdamThreads) adam_step(const __grid_constant__ Update a) {
  int which = 0;
  while (blockIdx.x >= a.end[which]) ++which;
  const Fitted& part = a.weights[which];
  const int64_t first = (blockIdx.x - (which ? a.end[which - 1] : 0)) * kAdamThreads * kAdamEach + thread_index();
  float weight[kAdamEach], gradient[kAdamEach], mean[kAdamEach], square[kAdamEach];
#pragma unroll
  for (int k = 0; k < kAdamEach; ++k) {
    const int64_t i = first + k * kAdamThreads;
    if (i < part.count)
      weight[k] = part.weight[i], gradient[k] = part.gradient[i], mean[k] = part.mean[i], square[k] = part.square[i];
  }
  const bool taken = a.ending[0] > 0;
  const Adam adam(a.lr, rintf(a.ending[1]));
  if (blockIdx.x == 0 && thread_index() == 0) *a.step += taken;
#pragma unroll
  for (int k = 0; k < kAdamEach; ++k) {
    const int64_t i = first + k * kAdamThreads;
    if (i >= part.count) return;
    part.gradient[i] = weight[k];
    if (!taken) continue;
    part.weight[i] = weight[k] + adam.step(gradient[k], mean[k], square[k], [](float x) { return sqrtf(x); });
    part.mean[i] = mean[k], part.square[i] = square[k];
  }
}

}  // namespace

void critic_gradient(const CriticGradient& a, const Context& context) {
  const Launcher launcher(context);
  const int64_t n = a.rows_v.rows, m = a.rows_l.rows, units = a.weight_v.rows;
  const auto on = [](const float* data, int64_t rows, int64_t width) {
    return tensor_on(data, DType::F32, rows, width);
  };
  float *hidden, *grad_a, *shares, *stats, *scores;
  std::tie(hidden, grad_a, shares, stats, scores) = launcher.scratch<float, float, float, float, float>(
      (n + m) * units, (n + m) * units, n * (units + 1), 3 * (n + 1), n * m);
  const int64_t row_tiles = ceil_div(n, kLayerTile) + ceil_div(m, kLayerTile);
  launcher.launch(first_layer, {row_tiles * ceil_div(units, kLayerWarps * kLayerTile), kLayerWarps * kWarp}, a, hidden);

  BoundForward bound{};
  bound.a = on(hidden, n, units), bound.b = on(hidden + n * units, m, units), bound.mask = a.mask;
  bound.weight = a.weight, bound.bias = a.bias, bound.stats = on(stats, 3, n + 1), bound.scores = on(scores, n, m);
  bound.value = a.value, bound.bound = a.bound, bound.cap = a.cap;
  bound_forward(bound, context);

  const float* one = stats + n;  // or 0 if the batch does not count, when every gradient is 0
  const BoundSlope<float> slope{stats, on(one, 1, 1), Tensor{}, 0, n + 1, Cap<float>(a.cap), a.bound == Bound::Jsd};
  launcher.launch(hidden_gradients, {(n + m) * ceil_div(units, kHiddenThreads), kHiddenThreads, sizeof(HiddenMemory)},
                  a, slope, hidden, scores, grad_a, shares);

  Products products{};
  int count = 0;
  int64_t blocks = 0;
  const auto add = [&](const Product& p, int64_t unfolded) {
    products.each[count] = p, products.unfolded[count] = unfolded;
    products.end[count++] = blocks += ceil_div(p.rows, kProductRows) * ceil_div(p.width, kWarp);
  };
  const auto add_side = [&](const float* grad, const Tensor& rows, const Tensor& weight, const Tensor& of_means,
                            float* of_weight) {
    const int64_t width = rows.width;
    if (of_means.present())
      add({grad, elements<float>(weight), elements<float>(of_means), units, 1, width, n, units, width}, of_means.width);
    add({grad, elements<float>(rows), of_weight, 1, units, width, units, rows.rows, width}, width);
  };
  const GradientLayout at(a);
  float* const gradients = elements<float>(a.gradients);
  add({one, shares, gradients + at.weight, 0, 0, units + 1, 1, n, units + 1}, units + 1);
  add({one, grad_a, gradients + at.bias_v, 0, 0, units, 1, n, units}, units);
  add_side(grad_a, a.rows_v, a.weight_v, a.grad_mean_v, gradients + at.weight_v);
  add_side(grad_a + n * units, a.rows_l, a.weight_l, a.grad_mean_l, gradients + at.weight_l);
  launcher.launch(write_products, {blocks, kProductWarps * kWarp, sizeof(ProductMemory)}, a, products, slope);
}

void critic_update(const CriticUpdate& a, const Context& context) {
  Update update{fitted_weights(a),
                {},
                elements<float>(a.gradients) + GradientLayout(a).taken,
                elements<int64_t>(a.step),
                static_cast<float>(a.lr)};
  int64_t blocks = 0;
  for (int k = 0; k < kFittedWeights; ++k)
    update.end[k] = blocks += ceil_div(update.weights[k].count, kAdamThreads * kAdamEach);
  Launcher(context).launch(adam_step, {blocks, kAdamThreads}, update);
}

}  // namespace cib::cuda
