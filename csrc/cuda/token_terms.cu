// The default loss's terms (common/tokens.h), with a block for each chunk of rows (chunks.h).
//
// Forward, one launch sums the chunks, a second joins each sample's, and one block takes the means over samples. Where
// a sample is one chunk, the first launch finishes it. Backward is one launch.
#include "cuda/chunks.h"
#include "cuda/totals.h"

namespace cib::cuda {
namespace {

// One number for each of the three terms.
struct Terms {
  double upper_v, upper_l, skl;

  CIB_DEVICE void operator+=(const Terms& x) { upper_v += x.upper_v, upper_l += x.upper_l, skl += x.skl; }

  template <class F>
  CIB_DEVICE Terms map(F f) const {
    return {f(upper_v), f(upper_l), f(skl)};
  }
};

struct TokenScratch {
  Tensor
      sums;  // Real [chunks x sides, the members of ChunkSums, the width in whole warps]; absent if samples are whole
  int* chunk_rows;       // [chunks, sides]
  int64_t* sample_rows;  // [samples, sides]
  Terms* shares;         // [samples, per_sample]
  int64_t per_sample;
};

// The rows of `sums`, and of a side's statistics.
enum ChunkSumsRow { kShift, kSum, kSquares, kChunkSumsRows };
enum MeanRow { kMeanShift, kMeanRemainder };

// Writes one feature's means, and returns its share of the terms.
template <class Real>
CIB_DEVICE Terms finish_token_feature(const TokenTermsForward& a, int64_t sample, int64_t d,
                                      const TokenMoments<Real, Real>& visual, const TokenMoments<Real, Real>& text) {
  const auto finish = [&](const Tensor& stats, const Tensor& means, const TokenMoments<Real, Real>& side) -> Real {
    if (d >= stats.width) return 0;
    Real* kept = elements<Real>(stats) + sample * stats.rows * stats.width + d;
    kept[kMeanShift * stats.width] = side.mean.shift;
    kept[kMeanRemainder * stats.width] = side.mean.remainder;
    elements<Real>(means)[sample * stats.width + d] = side.mean.shift + side.mean.remainder;
    return side.variance();
  };
  const bool compared = visual.count > 0 && text.count > 0 && equal_widths(a) && d < a.t_v.width;
  return {finish(a.stats_v, a.mean_v, visual), finish(a.stats_l, a.mean_l, text),
          compared ? visual.divergence(text) : 0};
}

// The whole warp must call.
CIB_DEVICE void write_token_shares(const TokenScratch& scratch, int64_t sample, int64_t tile, const Terms& share,
                                   int64_t visual_rows, int64_t text_rows) {
  const Terms sum = share.map([](double x) { return warp_sum(x); });
  if (lane_index() != 0) return;
  scratch.shares[sample * scratch.per_sample + tile] = sum;
  if (tile != 0) return;
  scratch.sample_rows[sample * kModalities + kVisual] = visual_rows;
  scratch.sample_rows[sample * kModalities + kText] = text_rows;
}

// A thread's ChunkSums of one side.
template <class Shape>
struct SideSums {
  using Real = typename Shape::Real;
  typename Shape::Row shift{}, sum{}, squares{};
  int rows = 0;

  CIB_DEVICE void add(const RowBatch<Shape>& batch) {
    if (rows == 0) shift = batch[0];
#pragma unroll
    for (int r = 0; r < Shape::kRows; ++r) {
      if (batch.offset[r] < 0) continue;
      const auto x = batch[r];
      Shape::each([&](int j, int e) {
        ChunkSums<Real> sums = at(j, e);
        sums.add(x[j][e]);
        sum[j][e] = sums.sum, squares[j][e] = sums.squares;
      });
      ++rows;
    }
  }

  CIB_DEVICE ChunkSums<Real> at(int j, int e) const { return {shift[j][e], sum[j][e], squares[j][e]}; }
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kMostThreads, Shape::kBlocks)
    sum_chunks(const __grid_constant__ TokenTermsForward a, const __grid_constant__ ChunkPlan plan,
               const __grid_constant__ TokenScratch scratch) {
  using P = typename Shape::P;
  using Real = typename Shape::Real;
  BlockIndex index;
  const int64_t tile = index.next(plan.tiles);
  const Chunk chunk = plan.chunks[index.last()];
  const bool whole = !Shape::kNormalize && !scratch.sums.present();
  SideSums<Shape> visual, sums;
#pragma unroll 1
  for (int side = 0; side < kModalities; ++side) {
    if (whole) visual = sums;
    sums = {};
    walk_chunk<Shape>(tokens_of(side, a), chunk, tile, rows_on_side(a, chunk, side),
                      [&](const RowBatch<Shape>& batch, Real) { sums.add(batch); });
    if (whole) continue;
    const int64_t slot = index.last() * kModalities + side;
    if (tile == 0 && thread_index() == 0) scratch.chunk_rows[slot] = sums.rows;
    if (sums.rows == 0) continue;
#pragma unroll
    for (int j = 0; j < Shape::kPacks; ++j) {
      real_row<P>(scratch.sums, slot, kShift).store(Shape::column(tile, j), sums.shift[j]);
      real_row<P>(scratch.sums, slot, kSum).store(Shape::column(tile, j), sums.sum[j]);
      real_row<P>(scratch.sums, slot, kSquares).store(Shape::column(tile, j), sums.squares[j]);
    }
  }
  if (!whole) return;
  Terms share{};
  Shape::each([&](int j, int e) {
    TokenMoments<Real, Real> of_visual, of_text;
    of_visual.add(visual.at(j, e), visual.rows);
    of_text.add(sums.at(j, e), sums.rows);
    share += finish_token_feature(a, chunk.sample, Shape::column(tile, j) + e, of_visual, of_text);
  });
  write_token_shares(scratch, chunk.sample, tile, share, visual.rows, sums.rows);
}

// A warp takes 32 features of a sample through its chunks.
template <class Real>
__global__ void __launch_bounds__(kWarp, 16)
    join_chunks(const __grid_constant__ TokenTermsForward a, const __grid_constant__ Chunks chunks,
                const __grid_constant__ TokenScratch scratch) {
  constexpr int kInFlight = 4;
  BlockIndex index;
  const int64_t tile = index.next(scratch.per_sample), sample = index.last(), width = scratch.sums.width;
  const int64_t d = tile * kWarp + lane_index(), end = chunks.first_of(sample + 1) * kModalities;
  TokenMoments<Real, Real> moments[kModalities];
#pragma unroll 1
  for (int64_t first = chunks.first_of(sample) * kModalities; first < end; first += kInFlight * kModalities) {
    int rows[kInFlight * kModalities];
    ChunkSums<Real> sums[kInFlight * kModalities] = {};
#pragma unroll
    for (int k = 0; k < kInFlight * kModalities; ++k) rows[k] = first + k < end ? scratch.chunk_rows[first + k] : 0;
#pragma unroll
    for (int k = 0; k < kInFlight * kModalities; ++k) {
      if (rows[k] == 0) continue;
      const Real* stored = elements<Real>(scratch.sums) + (first + k) * scratch.sums.group_stride + d;
      sums[k] = {stored[kShift * width], stored[kSum * width], stored[kSquares * width]};
    }
#pragma unroll
    for (int k = 0; k < kInFlight * kModalities; ++k) moments[k % kModalities].add(sums[k], rows[k]);
  }
  const Terms share = finish_token_feature(a, sample, d, moments[kVisual], moments[kText]);
  write_token_shares(scratch, sample, tile, share, moments[kVisual].count, moments[kText].count);
}

// The host cannot read cu_seqlens without waiting, so a malformed one makes the terms and their gradients NaN.
template <class Real>
__global__ void __launch_bounds__(kTotalsThreads)
    token_totals(const __grid_constant__ TokenTermsForward a, const __grid_constant__ Chunks chunks,
                 const __grid_constant__ TokenScratch scratch) {
  auto& block = shared_memory<BlockReduce>();
  const auto rows_of = [&](int64_t sample, int side) { return scratch.sample_rows[sample * kModalities + side]; };
  Terms sum{}, counted{};
  for (int64_t k = thread_index(); k < chunks.samples * scratch.per_sample; k += kTotalsThreads)
    sum += scratch.shares[k];
  for (int64_t sample = thread_index(); sample < chunks.samples; sample += kTotalsThreads) {
    const bool visual = rows_of(sample, kVisual) > 0, text = rows_of(sample, kText) > 0;
    counted +=
        chunks.well_formed(sample) ? Terms{1.0 * visual, 1.0 * text, 1.0 * (visual && text)} : Terms{NAN, NAN, NAN};
    elements<bool>(a.paired)[sample] = visual && text;
  }
  sum = sum.map([&](double x) { return block.sum(x); });
  const Terms weight = counted.map([&](double x) { return x = block.sum(x), x == 0 ? 1 : 1 / x; });
  if (thread_index() == 0) {
    *elements<Real>(a.upper_v) = static_cast<Real>(sum.upper_v * weight.upper_v);
    *elements<Real>(a.upper_l) = static_cast<Real>(sum.upper_l * weight.upper_l);
    *elements<Real>(a.skl) = static_cast<Real>(sum.skl * weight.skl);
  }
  for (int64_t sample = thread_index(); sample < chunks.samples; sample += kTotalsThreads) {
    const int64_t visual = rows_of(sample, kVisual), text = rows_of(sample, kText);
    const double in_skl = visual > 0 && text > 0 && equal_widths(a) ? weight.skl : 0;
    RowWeights<Real>::at(a.scale, sample, kVisual) = RowWeights<Real>::of(visual, weight.upper_v, in_skl);
    RowWeights<Real>::at(a.scale, sample, kText) = RowWeights<Real>::of(text, weight.upper_l, in_skl);
  }
}

// A thread's Lines for the rows of one role. The weights are read once, and the statistics a pack at a time.
template <class Shape>
struct RoleLines {
  using P = typename Shape::P;
  using Real = typename Shape::Real;
  typename Shape::Row shift, offset;
  Real slope;

  CIB_DEVICE RoleLines(const TokenTermsBackward& a, int64_t sample, int64_t tile, int role) {
    const int side = role == kText ? kText : kVisual;
    const Pull<Real> pull(a, sample, side), of_text = role == kBoth ? Pull<Real>(a, sample, kText) : pull;
    slope = role == kBoth ? pull.slope + of_text.slope : pull.slope;
    const Tensor &own = of_side(side, a.stats_v, a.stats_l), &other = of_side(side, a.stats_l, a.stats_v);
    const auto own_shift = real_row<P>(own, sample, kMeanShift), own_rest = real_row<P>(own, sample, kMeanRemainder);
    const auto other_shift = real_row<P>(other, sample, kMeanShift, equal_widths(a));
    const auto other_rest = real_row<P>(other, sample, kMeanRemainder, equal_widths(a));
    const auto grad_mean = real_row<P>(of_side(side, a.grad_mean_v, a.grad_mean_l), 0, sample);
    const bool whole = own_shift.whole() && other_shift.whole() && grad_mean.whole();
#pragma unroll
    for (int j = 0; j < Shape::kPacks; ++j) {
      const int64_t column = Shape::column(tile, j);
      Mean<P> mine, theirs;
      P grad;
      const auto read = [&](auto in_packs) {
        const auto load = [&](const RealRow<P>& row) { return row.template load<decltype(in_packs)::value>(column); };
        mine = {load(own_shift), load(own_rest)}, theirs = {load(other_shift), load(other_rest)};
        grad = load(grad_mean);
      };
      whole ? read(std::true_type{}) : read(std::false_type{});
      const auto feature = [](const Mean<P>& mean, int e) { return Mean<Real>{mean.shift[e], mean.remainder[e]}; };
#pragma unroll
      for (int e = 0; e < P::kWidth; ++e) set(j, e, pull.line(feature(mine, e), feature(theirs, e), grad[e]));
      if (role != kBoth) continue;
      grad = real_row<P>(a.grad_mean_l, 0, sample).template load<false>(column);
#pragma unroll
      for (int e = 0; e < P::kWidth; ++e) {
        Line<Real> line = at(j, e);
        line.add(of_text.slope, of_text.line(feature(theirs, e), feature(mine, e), grad[e]));
        set(j, e, line);
      }
    }
  }

  CIB_DEVICE Line<Real> at(int j, int e) const { return {shift[j][e], offset[j][e]}; }
  CIB_DEVICE void set(int j, int e, Line<Real> line) { shift[j][e] = line.shift, offset[j][e] = line.offset; }
};

template <class Shape>
CIB_DEVICE void store_token_gradients(const RowBatch<Shape>& batch, const RoleLines<Shape>& lines,
                                      typename Shape::Real inverse_width, const ChunkColumns<Shape>& to) {
  using Real = typename Shape::Real;
  [[maybe_unused]] RowSums<Shape> sums;
  if constexpr (Shape::kNormalize) {
#pragma unroll
    for (int r = 0; r < Shape::kRows; ++r) {
      const auto y = batch[r];
      Shape::each([&](int j, int e) {
        const Real grad_y = lines.at(j, e)(lines.slope, y[j][e]);
        sums.plain[r] += grad_y, sums.product[r] += grad_y * y[j][e];
      });
    }
    sums.join();
  }
#pragma unroll
  for (int r = 0; r < Shape::kRows; ++r) {
    if (batch.offset[r] < 0) continue;
    const Real mean_grad = sums.plain[r] * inverse_width, mean_product = sums.product[r] * inverse_width;
    auto y = batch[r];
    Shape::each([&](int j, int e) {
      const Real grad_y = lines.at(j, e)(lines.slope, y[j][e]);
      y[j][e] = Shape::kNormalize ? batch.norm[r].gradient(y[j][e], grad_y, mean_grad, mean_product) : grad_y;
    });
    to.store(batch.offset[r], y);
  }
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kMostThreads, Shape::kBlocks)
    token_gradients(const __grid_constant__ TokenTermsBackward a, const __grid_constant__ ChunkPlan plan) {
  BlockIndex index;
  const int64_t tile = index.next(plan.tiles);
  const Chunk chunk = plan.chunks[index.last()];
  const bool shared = !a.t_l.present();
  const RowBits visual = rows_on_side(a, chunk, kVisual), text = rows_on_side(a, chunk, kText);
  const RowBits both = shared ? visual & text : 0;
#pragma unroll 1
  for (int role = 0; role < (both ? kBoth + 1 : kBoth); ++role) {
    const Tensor& gradient = role == kText && !shared ? a.grad_t_l : a.grad_t_v;
    const RowBits rows = role == kBoth ? both : of_side(role, visual, text) & ~both;
    // The first role to write a gradient clears its padding.
    RowBits padding = first_rows(least(chunk.end, gradient.rows) - chunk.begin) & ~(shared ? visual | text : rows);
    if (shared && role != kVisual) padding = 0;
    if (!gradient.present() || !(rows | padding)) continue;
#pragma unroll 1
    while (padding) ChunkColumns<Shape>(gradient, chunk, tile).store(take_row(padding), {});
    if (!rows) continue;

    const RoleLines<Shape> lines(a, chunk.sample, tile, role);
    const ChunkColumns<Shape> to(gradient, chunk, tile);
    walk_chunk<Shape>(tokens_of(role, a), chunk, tile, rows, [&](const RowBatch<Shape>& batch, auto inverse_width) {
      store_token_gradients(batch, lines, inverse_width, to);
    });
  }
}

}  // namespace

void token_terms_forward(const TokenTermsForward& a, const Context& context) {
  const Launcher launcher(context);
  with_chunk_shape(a, [&](auto shape) {
    using Shape = decltype(shape);
    using Real = typename Shape::Real;
    ChunkPlan plan(launcher, a, shape);
    const bool whole = !Shape::kNormalize && !a.cu_seqlens.present() && plan.chunks.rows <= kLongestChunk;
    if (whole) plan.chunks = Chunks(a, kLongestChunk);
    const int64_t samples = plan.chunks.samples, slots = whole ? 0 : plan.chunks.count() * kModalities;

    TokenScratch scratch{};
    Real* sums;
    const int64_t pitch = ceil_div(plan.width, kWarp) * kWarp;
    scratch.per_sample = whole ? plan.tiles : pitch / kWarp;
    std::tie(sums, scratch.chunk_rows, scratch.sample_rows, scratch.shares) =
        launcher.scratch<Real, int, int64_t, Terms>(slots * kChunkSumsRows * pitch, slots, samples * kModalities,
                                                    samples * scratch.per_sample);
    if (!whole) scratch.sums = {sums, a.stats_v.dtype, slots, kChunkSumsRows, pitch, kChunkSumsRows * pitch, pitch, 1};
    const Grid grid{plan.blocks(), plan.threads, sizeof(typename Shape::Memory)};
    launcher.launch(sum_chunks<Shape>, grid, a, plan, scratch);
    if (!whole) launcher.launch(join_chunks<Real>, {samples * scratch.per_sample, kWarp}, a, plan.chunks, scratch);
    launcher.launch(token_totals<Real>, {1, kTotalsThreads, sizeof(BlockReduce)}, a, plan.chunks, scratch);
  });
}

void token_terms_backward(const TokenTermsBackward& a, const Context& context) {
  const Launcher launcher(context);
  with_chunk_shape(a, [&](auto shape) {
    using Shape = decltype(shape);
    const ChunkPlan plan(launcher, a, shape);
    launcher.launch(token_gradients<Shape>, {plan.blocks(), plan.threads, sizeof(typename Shape::Memory)}, a, plan);
  });
}

}  // namespace cib::cuda
