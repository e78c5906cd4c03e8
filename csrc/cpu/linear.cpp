// A float32 linear layer on a few rows, as the critic's are at the batch sizes of a large model. Its time is that of
// reading the weight, so each direction reads it once, in order. Matrix libraries pack it first, which takes twice
// that.
//
// Forward, a task takes a block of outputs. Backward, it takes a strip of features through all outputs, and writes both
// gradients in the same pass.
#include "cpu/parallel.h"
#include "cpu/tensor.h"

namespace cib::CIB_ISA {
namespace {

using Dense = Matrix<float, DType::F32>;
constexpr int kOutputsAtOnce = kRowsAtOnce;  // which is how far `load` prefetches
constexpr int64_t kOutputsOfATask = 8 * kOutputsAtOnce, kLeastStrip = 128;

// Outputs from `first` on, for rows from `row` on. Those past the end repeat the last, and are not written.
template <int Rows>
void write_outputs(const LinearForward& args, int64_t row, int64_t first) {
  const Dense rows(args.rows), weight(args.weight);
  const int64_t outputs = args.weight.rows;
  Floats sums[Rows][kOutputsAtOnce] = {};
  for_vectors<float>(0, args.rows.width, [&](int64_t d, auto lanes) CIB_LAMBDA {
#pragma GCC unroll 4
    for (int k = 0; k < kOutputsAtOnce; ++k) {
      const Floats w = weight.load(std::min(first + k, outputs - 1), d, lanes);
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) sums[r][k] += w * rows.reload(row + r, d, lanes);
    }
  });
  for (int r = 0; r < Rows; ++r) {
    for (int64_t o = first; o < std::min(first + kOutputsAtOnce, outputs); ++o) {
      elements<float>(args.output)[(row + r) * outputs + o] = float(sum_lanes(sums[r][o - first]));
    }
  }
}

template <int Outputs>
void add_gradients(const LinearBackward& args, int64_t first, int64_t begin, int64_t end) {
  const Dense rows(args.rows), weight(args.weight);
  const int64_t width = args.rows.width, count = args.rows.rows, pitch = args.grad_output.row_stride;
  const float* grad = elements<float>(args.grad_output) + first;
  float *const grad_rows = elements<float>(args.grad_rows), *const grad_weight = elements<float>(args.grad_weight);
  for_vectors<float>(begin, end, [&](int64_t d, auto lanes) CIB_LAMBDA {
    Floats w[Outputs], of_weight[Outputs] = {};
#pragma GCC unroll 4
    for (int k = 0; k < Outputs; ++k) w[k] = weight.load(first + k, d, lanes);
    for (int64_t i = 0; i < count; ++i) {
      const Floats x = rows.reload(i, d, lanes);
      Floats of_row{};
#pragma GCC unroll 4
      for (int k = 0; k < Outputs; ++k) of_weight[k] += grad[i * pitch + k] * x, of_row += grad[i * pitch + k] * w[k];
      float* const sum = grad_rows + i * width + d;
      write(sum, first ? read<Floats>(sum, lanes, sizeof(float)) + of_row : of_row, lanes, sizeof(float));
    }
    if (!grad_weight) return;
#pragma GCC unroll 4
    for (int k = 0; k < Outputs; ++k) write(grad_weight + (first + k) * width + d, of_weight[k], lanes, sizeof(float));
  });
}

}  // namespace

void linear_forward(const LinearForward& args, const Context& context) {
  const int64_t outputs = args.weight.rows, rows = args.rows.rows;
  parallel_for(context, ceil_div(outputs, kOutputsOfATask), double(outputs) * args.weight.width,
               [&](int64_t task, int) {
                 const int64_t end = std::min((task + 1) * kOutputsOfATask, outputs);
                 for (int64_t first = task * kOutputsOfATask; first < end; first += kOutputsAtOnce) {
                   int64_t row = 0;
                   for (; kVectorBytes == 64 && row + 4 <= rows; row += 4) write_outputs<4>(args, row, first);
                   for (; row + 2 <= rows; row += 2) write_outputs<2>(args, row, first);
                   if (row < rows) write_outputs<1>(args, row, first);
                 }
               });
}

void linear_backward(const LinearBackward& args, const Context& context) {
  const int64_t outputs = args.weight.rows, width = args.weight.width;
  const int64_t strip = round_up(ceil_div(width, context.threads), kLeastStrip);
  parallel_for(context, ceil_div(width, strip), double(outputs) * width, [&](int64_t task, int) {
    const int64_t begin = task * strip, end = std::min(begin + strip, width);
    int64_t o = 0;
    for (; o + kOutputsAtOnce <= outputs; o += kOutputsAtOnce) add_gradients<kOutputsAtOnce>(args, o, begin, end);
    for (; o < outputs; ++o) add_gradients<1>(args, o, begin, end);
  });
}

}  // namespace cib::CIB_ISA
