// Walking a chunk of token rows (common/tokens.h), for token_terms.cu.
//
// A thread owns a few packs of features and takes them through every real row of the chunk, so its sums and statistics
// stay in registers. Without normalisation a block is one warp and takes a tile of the features. With it, a block holds
// whole rows, and normalises them between loading and using them.
#pragma once

#include "common/tokens.h"
#include "cuda/launch.h"
#include "cuda/pack.h"

namespace cib::cuda {

// One bit for each row of a chunk.
using RowBits = unsigned long long;
constexpr int kLongestChunk = 64, kShortestChunk = 16;

template <class Pack_, bool Normalize>
struct ChunkShape {
  using P = Pack_;
  using Real = typename P::Real;
  static constexpr bool kNormalize = Normalize;
  static constexpr int kPacks = Normalize ? 64 / sizeof(P) : 1;  // of one thread
  static constexpr int kFeatures = kPacks * P::kWidth;
  static constexpr int kRows = !Normalize ? 8 : P::kWidth == 8 ? 2 : 1;  // in flight
  // Wider storage needs more registers. These give the widths of `widest_normalised` in cibext/ops/tokens.py.
  static constexpr int kMostThreads = !Normalize ? kWarp : P::kWidth == 8 ? 512 : P::kWidth == 4 ? 384 : 256;
  static constexpr int kBlocks = Normalize ? 1 : P::kWidth == 8 ? 12 : 16;  // to a multiprocessor: the register limit

  using Row = Array<P, kPacks>;
  using Memory = Array<Array<Real, 2 * kRows>, kMostThreads / kWarp>;

  static int threads(int64_t width) {
    const int64_t wanted = Normalize ? ceil_div(width, kFeatures * kWarp) * kWarp : kWarp;
    if (wanted > kMostThreads) throw std::runtime_error("cibext: these rows are too wide to normalise in the kernel");
    return static_cast<int>(wanted);
  }

  // The first feature of this thread's pack j.
  static CIB_DEVICE int64_t column(int64_t tile, int j) {
    return Normalize ? (j * static_cast<int>(blockDim.x) + thread_index()) * P::kWidth
                     : (tile * kWarp + thread_index()) * P::kWidth;
  }

  // Calls f(j, e) for feature e of each pack j.
  template <class F>
  static CIB_DEVICE void each(F f) {
#pragma unroll
    for (int k = 0; k < kFeatures; ++k) f(k / P::kWidth, k % P::kWidth);
  }
};

// Calls f with the shape for these tokens.
template <class Args, class F>
void with_chunk_shape(const Args& a, F f) {
  const auto with_pack = [&](auto pack) {
    a.normalize ? f(ChunkShape<decltype(pack), true>{}) : f(ChunkShape<decltype(pack), false>{});
  };
  if (a.t_v.dtype == DType::F64) return with_pack(Pack<double>{});
  a.t_v.dtype == DType::F32 || a.t_l.dtype == DType::F32 ? with_pack(Pack<float>{}) : with_pack(Pack<float, 8>{});
}

// A grid with a block for each tile of each chunk.
struct ChunkPlan {
  Chunks chunks;
  int64_t width, tiles;
  int threads;

  // Chunks are as long as still gives each multiprocessor the warps that it can hold.
  template <class Shape, class Args>
  ChunkPlan(const Launcher& launcher, const Args& a, Shape)
      : chunks(a, kLongestChunk),
        width(std::max(a.t_v.width, tokens_of(kText, a).width)),
        tiles(Shape::kNormalize ? 1 : ceil_div(width, Shape::kFeatures * kWarp)),
        threads(Shape::threads(width)) {
    while (chunks.length > kShortestChunk && blocks() * threads < 16 * kWarp * launcher.multiprocessors()) {
      chunks = Chunks(a, chunks.length / 2);
    }
  }

  int64_t blocks() const { return chunks.count() * tiles; }
};

CIB_DEVICE RowBits first_rows(int64_t count) {
  return count <= 0 ? 0 : count >= kLongestChunk ? ~RowBits{0} : (RowBits{1} << count) - 1;
}

// The whole warp must call.
template <class Args>
CIB_DEVICE RowBits rows_on_side(const Args& a, const Chunk& chunk, int side) {
  const Tensor& mask = of_side(side, a.mask_v, a.mask_l);
  const int64_t end = least(chunk.real_end, tokens_of(side, a).rows);
  if (!mask.present()) return first_rows(end - chunk.begin);
  const RowBits low = real_rows(mask, chunk.group, chunk.begin, end);
  return end - chunk.begin <= kWarp ? low
                                    : low | RowBits{real_rows(mask, chunk.group, chunk.begin + kWarp, end)} << kWarp;
}

// Removes the lowest bit and returns its place, or -1.
CIB_DEVICE int take_row(RowBits& rows) {
  const int row = __ffsll(static_cast<long long>(rows)) - 1;
  rows &= rows - 1;
  return row;
}

// Two sums for each row in flight, over the whole block. Every thread must call, and gets the same bits.
template <class Shape>
struct RowSums {
  using Real = typename Shape::Real;
  Array<Real, Shape::kRows> plain{}, product{};

  CIB_DEVICE void join() {
    auto& memory = shared_memory<typename Shape::Memory>();
#pragma unroll
    for (int r = 0; r < Shape::kRows; ++r) plain[r] = warp_sum(plain[r]), product[r] = warp_sum(product[r]);
    __syncthreads();  // the previous sums may still be being read
#pragma unroll
    for (int r = 0; r < Shape::kRows; ++r) {
      if (lane_index() == 0) memory[warp_index()][2 * r] = plain[r], memory[warp_index()][2 * r + 1] = product[r];
      plain[r] = product[r] = 0;
    }
    __syncthreads();
#pragma unroll 1
    for (int w = 0; w < static_cast<int>(blockDim.x / kWarp); ++w) {
#pragma unroll
      for (int r = 0; r < Shape::kRows; ++r) plain[r] += memory[w][2 * r], product[r] += memory[w][2 * r + 1];
    }
  }
};

// A thread's packs in the rows of a chunk.
template <class Shape>
struct ChunkColumns {
  using P = typename Shape::P;

  CIB_DEVICE ChunkColumns(const Tensor& x, const Chunk& chunk, int64_t tile)
      : first_(address<P>(x, chunk.group, chunk.begin, Shape::column(tile, 0))),
        pitch_(x.row_stride * element_bytes<P>(x.dtype)),
        inside_(static_cast<int>(x.width < Shape::column(tile, 0) ? 0
                                                                  : least<int64_t>(x.width - Shape::column(tile, 0),
                                                                                   Shape::kFeatures * blockDim.x))),
        dtype_(x.dtype) {}

  CIB_DEVICE DType dtype() const { return dtype_; }

  CIB_DEVICE bool has(int j, int e) const { return skip(j) + e < inside_; }

  CIB_DEVICE Bits fetch(int row, int j) const {
    return row >= 0 && has(j, 0) ? fetch_bytes<P>(at(row, j), bytes(j), dtype_) : Bits{};
  }

  CIB_DEVICE void store(int row, const typename Shape::Row& value) const {
#pragma unroll
    for (int j = 0; j < Shape::kPacks; ++j) {
      if (has(j, 0)) store_bytes(at(row, j), bytes(j), dtype_, value[j]);
    }
  }

 private:
  static CIB_DEVICE int skip(int j) { return j * static_cast<int>(blockDim.x) * P::kWidth; }  // features after pack 0
  CIB_DEVICE char* at(int row, int j) const { return first_ + row * pitch_ + skip(j) * element_bytes<P>(dtype_); }
  CIB_DEVICE int bytes(int j) const { return least(inside_ - skip(j), P::kWidth) * element_bytes<P>(dtype_); }

  char* first_;
  int64_t pitch_;
  int inside_;  // features from this thread's first to the row's end
  DType dtype_;
};

// The next few real rows of a chunk. Features past the end, and rows that are not there, read as 0.
template <class Shape>
struct RowBatch {
  using P = typename Shape::P;
  using Real = typename Shape::Real;
  static constexpr int kRows = Shape::kRows;

  int offset[kRows];  // in the chunk; -1 for none
  RowNorm<Real> norm[kRows];

  CIB_DEVICE RowBatch(const ChunkColumns<Shape>& from, RowBits& rows, Real inverse_width) : dtype_(from.dtype()) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      offset[r] = take_row(rows);
#pragma unroll
      for (int j = 0; j < Shape::kPacks; ++j) bits_[r][j] = from.fetch(offset[r], j);
    }
    if constexpr (Shape::kNormalize) normalise(from, inverse_width);
  }

  CIB_DEVICE typename Shape::Row operator[](int r) const {
    if constexpr (Shape::kNormalize) return normalised_[r];
    return {{decode<P>(bits_[r][0], dtype_)}};
  }

 private:
  CIB_DEVICE void normalise(const ChunkColumns<Shape>& from, Real inverse_width) {
    auto& x = normalised_;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int j = 0; j < Shape::kPacks; ++j) x[r][j] = decode<P>(bits_[r][j], dtype_);
    }
#pragma unroll 1
    for (bool again = false;; again = true) {
      RowSums<Shape> sums;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        Shape::each([&](int j, int e) { sums.plain[r] += x[r][j][e], sums.product[r] += x[r][j][e] * x[r][j][e]; });
      }
      sums.join();
      bool settled = true;
#pragma unroll
      for (int r = 0; r < kRows; ++r) settled &= norm[r].measure(sums.plain[r], sums.product[r], inverse_width);
      if (settled || again) break;
      // The rows themselves move, so each norm's shift stays 0.
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        Shape::each([&](int j, int e) { x[r][j][e] = from.has(j, e) ? x[r][j][e] - norm[r].remainder : 0; });
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      Shape::each([&](int j, int e) { x[r][j][e] = from.has(j, e) ? norm[r](x[r][j][e]) : 0; });
    }
  }

  DType dtype_;
  Bits bits_[kRows][Shape::kPacks];
  typename Shape::Row normalised_[kRows];
};

// Calls f(a RowBatch, 1 / width) until it has had all of `rows`. With normalisation, the whole block must call.
template <class Shape, class F>
CIB_DEVICE void walk_chunk(const Tensor& x, const Chunk& chunk, int64_t tile, RowBits rows, F f) {
  const ChunkColumns<Shape> from(x, chunk, tile);
  const auto inverse_width = 1 / static_cast<typename Shape::Real>(x.width);
#pragma unroll 1
  while (rows) f(RowBatch<Shape>(from, rows, inverse_width), inverse_width);
}

}  // namespace cib::cuda
