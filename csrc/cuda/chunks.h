// What the token kernels share: a thread's view of a chunk of rows (common/tokens.h), and what forward leaves behind.
#pragma once

#include "common/tokens.h"
#include "cuda/launch.h"
#include "cuda/pack.h"

namespace cib::cuda {

// One bit for each row of a chunk.
using RowBits = unsigned long long;
constexpr int kLongestChunk = 64;

// How the tokens lie in memory. They are regular if both sides have one narrow dtype and every pack is whole and
// aligned. Their kernels then have no test of dtype or alignment. Without `Stored`, a kernel takes any tokens.
template <class Pack_, DType Stored = DType::Absent>
struct Storage {
  using P = Pack_;
  using Real = typename P::Real;
  static constexpr bool kRegular = Stored != DType::Absent;

  static CIB_DEVICE DType dtype(DType given) { return kRegular ? Stored : given; }
};

// A gradient is contiguous and has its tokens' dtype and width, but its address must be checked.
template <class Args>
bool are_regular(const Args& a, const Tensor& grad_v = {}, const Tensor& grad_l = {}) {
  const int64_t per_pack = a.t_v.dtype == DType::F32 ? 4 : 8;
  const auto regular = [&](const Tensor& x) {
    return !x.present() || (x.dtype == a.t_v.dtype && reinterpret_cast<uintptr_t>(x.data) % 16 == 0 &&
                            (x.width | x.row_stride | x.group_stride) % per_pack == 0);
  };
  return regular(a.t_v) && regular(a.t_l) && regular(grad_v) && regular(grad_l);
}

// Calls f with the Storage.
template <class F>
void with_storage(DType dtype, bool regular, F f) {
  if (dtype == DType::F64) return f(Storage<Pack<double>>{});
  if (!regular) return f(Storage<Pack<float>>{});
  if (dtype == DType::F32) return f(Storage<Pack<float>, DType::F32>{});
  dtype == DType::F16 ? f(Storage<Pack<float, 8>, DType::F16>{}) : f(Storage<Pack<float, 8>, DType::BF16>{});
}

// A grid with a block for each tile of features of each chunk.
struct ChunkPlan {
  Chunks chunks;
  int64_t tiles;
  int threads;

  int64_t blocks() const { return chunks.count() * tiles; }
};

template <class Args>
CIB_INLINE int64_t wider_side(const Args& a) {
  return a.t_v.width > tokens_of(kText, a).width ? a.t_v.width : tokens_of(kText, a).width;
}

CIB_DEVICE RowBits first_rows(int64_t count) {
  return count <= 0 ? 0 : count >= kLongestChunk ? ~RowBits{0} : (RowBits{1} << count) - 1;
}

// Removes the lowest bit and returns its place, or -1.
CIB_DEVICE int take_row(RowBits& rows) {
  const int row = __ffsll(static_cast<long long>(rows)) - 1;
  rows &= rows - 1;
  return row;
}

// The real rows of a chunk on each side.
struct ChunkRows {
  using Memory = Array<unsigned, 2 * kModalities>;
  RowBits visual, text;

  // Every thread must call. The warps read the masks side by side, so that the block waits for memory once.
  template <class Args>
  CIB_DEVICE ChunkRows(const Args& a, const Chunk& chunk, Memory& words)
      : visual(first_rows(least(chunk.real_end, a.t_v.rows) - chunk.begin)),
        text(first_rows(least(chunk.real_end, tokens_of(kText, a).rows) - chunk.begin)) {
    if (!a.mask_v.present() && !a.mask_l.present()) return;
#pragma unroll 1
    for (int word = warp_index(); word < 2 * kModalities; word += warp_count()) {
      const int side = word % kModalities;
      const unsigned real = real_rows(of_side(side, a.mask_v, a.mask_l), chunk.group, chunk.begin + word / 2 * kWarp,
                                      least(chunk.real_end, tokens_of(side, a).rows));
      if (lane_index() == 0) words[word] = real;
    }
    __syncthreads();
    visual = words[kVisual] | RowBits{words[kModalities + kVisual]} << kWarp;
    text = words[kText] | RowBits{words[kModalities + kText]} << kWarp;
  }

  CIB_DEVICE RowBits on(int side) const { return side == kVisual ? visual : text; }
};

// The rows of a chunk whose gradients one role writes, and those that it clears. It has none if they are not wanted.
struct RoleRows {
  const Tensor& gradient;
  RowBits real = 0, padding = 0;

  CIB_DEVICE RoleRows(const TokenTermsBackward& a, const Chunk& chunk, const ChunkRows& rows, int role)
      : gradient(role == kText && a.t_l.present() ? a.grad_t_l : a.grad_t_v) {
    if (!gradient.present()) return;
    const bool shared = !a.t_l.present();
    const RowBits both = shared ? rows.visual & rows.text : 0;
    real = role == kBoth ? both : rows.on(role) & ~both;
    if (shared && role != kVisual) return;
    padding = first_rows(least(chunk.end, gradient.rows) - chunk.begin) & ~(shared ? rows.visual | rows.text : real);
  }

  static CIB_DEVICE int roles(const TokenTermsBackward& a, const ChunkRows& rows) {
    return !a.t_l.present() && (rows.visual & rows.text) ? kBoth + 1 : kBoth;
  }
};

// A thread's packs in the rows of a chunk: pack j starts at feature `column + j * step`.
template <class S>
class ChunkColumns {
 public:
  using P = typename S::P;

  CIB_DEVICE ChunkColumns(const Tensor& x, const Chunk& chunk, int64_t column, int step = 0)
      : dtype_(x.dtype),
        column_(column),
        inside_(column >= x.width ? 0 : static_cast<int>(least<int64_t>(x.width - column, INT32_MAX))),
        step_(step) {
    point_at(x, chunk);
  }

  // The same packs of a tensor with the same width and dtype.
  CIB_DEVICE ChunkColumns within(const Tensor& x, const Chunk& chunk) const {
    ChunkColumns columns = *this;
    columns.point_at(x, chunk);
    return columns;
  }

  // Whether feature e of pack j lies inside the row.
  CIB_DEVICE bool has(int j, int e = 0) const { return j * step_ + (S::kRegular ? 0 : e) < inside_; }

  // Features past the end read as 0.
  CIB_DEVICE Bits fetch(int row, int j = 0, bool wanted = true) const {
    if (!wanted || !has(j)) return {};
    return S::kRegular ? fetch_whole(at(row, j)) : fetch_bytes<P>(at(row, j), bytes(j), dtype_);
  }

  CIB_DEVICE P decoded(const Bits& bits) const { return decode<P>(bits, S::dtype(dtype_)); }

  CIB_DEVICE void store(int row, int j, const P& value) const {
    if (!has(j)) return;
    S::kRegular ? store_whole(at(row, j), encode(value, S::dtype(dtype_)))
                : store_bytes(at(row, j), bytes(j), dtype_, value);
  }

 private:
  CIB_DEVICE void point_at(const Tensor& x, const Chunk& chunk) {
    first_ =
        static_cast<char*>(x.data) + (chunk.group * x.group_stride + chunk.begin * x.row_stride + column_) * element();
    pitch_ = x.row_stride * element();
    compute_here(first_);
  }

  CIB_DEVICE int element() const { return element_bytes<P>(S::dtype(dtype_)); }
  CIB_DEVICE char* at(int row, int j) const { return first_ + j * step_ * element() + row * pitch_; }
  CIB_DEVICE int bytes(int j) const { return least(inside_ - j * step_, P::kWidth) * element(); }

  DType dtype_;
  char* first_;
  int64_t column_, pitch_;
  int inside_, step_;  // features from this thread's first to the row's end, and to its next pack
};

// The rows of a side's statistics.
enum MeanRow { kMeanShift, kMeanRemainder };

// Part of a sample's total variance on each side, and of the squared distance between its means.
template <class Real>
using Share = Array<Real, 3>;
constexpr int kGap = kModalities;

// What the forward launches hand on. A slot is one side of one chunk, and only those with rows are written.
template <class Real>
struct TokenScratch {
  int* rows;             // [slots]
  Real *shift, *offset;  // [slots, pitch]: the mean is their sum. Normalised rows need no offset, which is then null
  Real* squares;         // [slots, tiles]: around that mean, summed over the tile's features
  int64_t pitch;

  int64_t* sample_rows;  // [samples, sides]
  Share<Real>* shares;   // [samples, per_sample]
  int64_t per_sample;
};

// Writes one feature's means, and returns its part of the squared distance between them.
template <class Real>
CIB_DEVICE Real write_means(const TokenTermsForward& a, int64_t sample, int64_t d, const Mean<Real>& visual,
                            const Mean<Real>& text) {
  const auto write = [&](const Tensor& stats, const Tensor& means, const Mean<Real>& mean) {
    if (d >= stats.width) return;
    Real* kept = elements<Real>(stats) + sample * stats.group_stride + d;
    kept[kMeanShift * stats.width] = elements<Real>(means)[sample * stats.width + d] = mean.shift;
    kept[kMeanRemainder * stats.width] = mean.remainder;
  };
  write(a.stats_v, a.mean_v, visual.rounded());
  write(a.stats_l, a.mean_l, text.rounded());
  const Real gap = visual.minus(text);
  return gap * gap;
}

// One thread of the block calls this. The block's share comes in with sums of squares, and leaves with variances.
template <class Real>
CIB_DEVICE void write_share(const TokenTermsForward& a, const TokenScratch<Real>& scratch, int64_t sample, int64_t part,
                            const Share<Real>& sums, int64_t visual_rows, int64_t text_rows) {
  const Real visual = visual_rows ? sums[kVisual] / static_cast<Real>(visual_rows) : 0;
  const Real text = text_rows ? sums[kText] / static_cast<Real>(text_rows) : 0;
  const bool compared = visual_rows && text_rows && equal_widths(a);
  scratch.shares[sample * scratch.per_sample + part] = {
      {visual, text, compared ? (visual + text + sums[kGap]) / 2 : 0}};
  if (part != 0) return;
  scratch.sample_rows[sample * kModalities + kVisual] = visual_rows;
  scratch.sample_rows[sample * kModalities + kText] = text_rows;
}

}  // namespace cib::cuda
