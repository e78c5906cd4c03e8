// What Python hands to a back end: one plain struct per kernel, filled by member name. No torch header is involved.
//
// Python has checked every shape and allocated every output. It also guarantees that
//  - the last axis of every floating input has stride 1 (any other stride, 0 included, and any element-aligned
//    address may occur), and has at least one element; the other axes may be empty;
//  - floating inputs are either all float64 or any mix of the three narrower types. "Real" below is float64 in the
//    first case and float32 in the second;
//  - outputs are contiguous and uninitialised. A kernel writes every element of each that is present.
// A gradient has its input's dtype, and is absent when the input is absent or needs none.
#pragma once

#include <cstddef>
#include <cstdint>
#include <tuple>

#ifdef __CUDACC__
#define CIB_INLINE __host__ __device__ __forceinline__
#else
#define CIB_INLINE inline __attribute__((always_inline))
#endif

#if defined(__CUDA_ARCH__)
#define CIB_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define CIB_UNROLL
#else
#define CIB_UNROLL _Pragma("GCC unroll 32")
#endif

namespace cib {

// Masks arrive as integers of 1, 2, 4 or 8 bytes; only zero against nonzero matters.
enum class DType : int { Absent, F16, BF16, F32, F64, I8, I16, I32, I64 };

// Axes are aligned to the right: [N, D] arrives as one group, and [D] as one row. A missing axis has size 1, stride 0.
struct Tensor {
  void* data;
  DType dtype;
  int64_t groups, rows, width;
  int64_t group_stride, row_stride, step;  // in elements

  CIB_INLINE bool present() const { return dtype != DType::Absent; }
};

// Entry [row, column] of an integer tensor; `absent` if there is none.
CIB_INLINE int64_t integer(const Tensor& x, int64_t row, int64_t column, int64_t absent = 0) {
  const int64_t at = row * x.row_stride + column * x.step;
  switch (x.dtype) {
    case DType::I8: return static_cast<const int8_t*>(x.data)[at];
    case DType::I16: return static_cast<const int16_t*>(x.data)[at];
    case DType::I32: return static_cast<const int32_t*>(x.data)[at];
    case DType::I64: return static_cast<const int64_t*>(x.data)[at];
    default: return absent;
  }
}

// Whether row `row` of group `group` is real under a [G, N] or [N] mask.
CIB_INLINE bool is_real(const Tensor& mask, int64_t group, int64_t row) { return integer(mask, group, row, 1) != 0; }

// For tensors that are known to hold T.
template <class T>
CIB_INLINE T* elements(const Tensor& x) {
  return static_cast<T*>(x.data);
}

// A contiguous [rows, width] tensor on memory that a kernel has made for another.
inline Tensor tensor_on(const void* data, DType dtype, int64_t rows, int64_t width) {
  return {const_cast<void*>(data), dtype, 1, rows, width, 0, width, 1};
}

// Element `at` of a scalar or one-axis tensor that holds T; 0 if it is absent.
template <class T>
CIB_INLINE T element(const Tensor& x, int64_t at = 0) {
  return x.present() ? elements<T>(x)[at * x.step] : 0;
}

template <class T>
CIB_INLINE T least(T x, T y) {
  return x < y ? x : y;
}

template <class T>
CIB_INLINE T most(T x, T y) {
  return x > y ? x : y;
}

CIB_INLINE int64_t ceil_div(int64_t x, int64_t y) { return (x + y - 1) / y; }

struct Context {
  int threads;   // CPU. CUDA: unless 0, the number of multiprocessors to plan for, in place of the card's.
  int device;    // CUDA
  void* stream;  // CUDA
  // CUDA: uninitialised scratch from torch's allocator, ordered on `stream` and valid until the kernel call returns.
  void* (*allocate)(void* owner, size_t bytes);
  void* owner;
};

// The first declares a struct's tensors, and the second lists its other members. Both tell the bindings the names.
#define CIB_TENSORS(...)                                    \
  Tensor __VA_ARGS__;                                       \
  static constexpr const char* kTensorNames = #__VA_ARGS__; \
  auto tensors() { return std::tie(__VA_ARGS__); }
#define CIB_OPTIONS(...)                                    \
  static constexpr const char* kOptionNames = #__VA_ARGS__; \
  auto options() { return std::tie(__VA_ARGS__); }

// In the Gaussian kernels `value` is [G], or a scalar if `mean`, and `grad_value` is shaped like it, so that
// element(grad_value, g) serves both. `scale` is the weight of each real row of a group in the value:
// 1 / n, divided by the number of groups that count if `mean`, and 0 for a group that does not count.
// `scale`, `stats`, `weights` and `scores` pass from a back end's forward kernel to its own backward kernel.

struct ClubForward {
  CIB_TENSORS(t, mu, logvar, mask,  // the inputs
              value, scale,         // Real; scale is [G]
              stats)                // Real [G, S, D]: a Club with logvar, else the Mean of t and that of any mu
  bool mean;
  CIB_OPTIONS(mean)
};

struct ClubBackward {
  CIB_TENSORS(grad_value, t, mu, logvar, mask, scale, stats, grad_t, grad_mu, grad_logvar)
  CIB_OPTIONS()
};

struct L1OutForward {
  CIB_TENSORS(t, mu, logvar, mask,  // the inputs
              value, scale,         // Real; scale is [G]
              stats,                // float64 [G, N]: each row's logsumexp over the other rows
              weights)              // Real [G, N, N]: the softmax over the other rows. Absent if too large to keep.
  bool mean;
  CIB_OPTIONS(mean)
};

struct L1OutBackward {
  CIB_TENSORS(grad_value, t, mu, logvar, mask, scale, stats, weights, grad_t, grad_mu, grad_logvar)
  CIB_OPTIONS()
};

struct SklForward {
  CIB_TENSORS(mu_p, logvar_p, mu_q, logvar_q, mask,  // the inputs
              value, scale)                          // Real; scale is [G]
  bool mean;
  CIB_OPTIONS(mean)
};

struct SklBackward {
  CIB_TENSORS(grad_value, mu_p, logvar_p, mu_q, logvar_q, mask, scale, grad_mu_p, grad_logvar_p, grad_mu_q,
              grad_logvar_q)
  CIB_OPTIONS()
};

struct SklPairsForward {
  CIB_TENSORS(mu_p, logvar_p, mu_q, logvar_q, mask_p, mask_q,  // the inputs
              value, scale,                                    // Real; scale is [G, 2]: for the rows of p, then of q
              stats)  // Real [G, S, D]: two PairSides and their shift with either logvar, else two Means
  bool mean;
  CIB_OPTIONS(mean)
};

struct SklPairsBackward {
  CIB_TENSORS(grad_value, mu_p, logvar_p, mu_q, logvar_q, mask_p, mask_q, scale, stats, grad_mu_p, grad_logvar_p,
              grad_mu_q, grad_logvar_q)
  CIB_OPTIONS()
};

// Everything that the default loss needs from the tokens of B samples, in one pass. See common/tokens.h.
struct TokenTermsForward {
  CIB_TENSORS(t_v, t_l, mask_v, mask_l,  // without t_l, both masks pick rows of t_v
              cu_seqlens,                // [B + 1], if the samples lie end to end in one group
              upper_v, upper_l, skl,     // Real scalars; skl is 0 if the widths differ
              mean_v, mean_l,            // Real [B, Dv], [B, Dl]; 0 for a side without real rows
              paired,                    // bool [B]: both sides have a real row
              scale,                     // Real [B, 2, 3]: the RowWeights of each side
              stats_v, stats_l)          // Real [B, 2, Dv], [B, 2, Dl]: each side's Mean
  bool normalize;
  CIB_OPTIONS(normalize)
};

// In this kernel and the bounds', `loss` is beta (upper_v + upper_l - the bound + skl). It and its terms may be absent.
struct TokenTermsBackward {
  CIB_TENSORS(grad_loss, grad_upper_v, grad_upper_l, grad_skl, grad_mean_v, grad_mean_l,  // Real; an absent one is 0
              t_v, t_l, mask_v, mask_l, cu_seqlens, scale, stats_v, stats_l, grad_t_v, grad_t_l)
  bool normalize;
  double beta;
  CIB_OPTIONS(normalize, beta)
};

struct ScoresForward {
  CIB_TENSORS(a, b, weight, bias,  // [N, H], [M, H], [H], one element or absent
              scores)              // Real [N, M]
  CIB_OPTIONS()
};

struct ScoresBackward {
  CIB_TENSORS(grad_scores, a, b, weight, bias, grad_a, grad_b, grad_weight, grad_bias)
  CIB_OPTIONS()
};

// For R rows of an [N, M] matrix of scores, from row `first` on. Row i's true pair is in column i, and `mask` is [M].
// Every floating tensor is Real. A row that is not real gets zeros.
struct RowTermsForward {
  CIB_TENSORS(scores, mask,  // the inputs; scores is [R, M]
              matched,       // [R]: the true pair's capped score
              others, sums)  // [R], equal: over the other real columns, the logsumexp or the sum of softplus
  int64_t first;
  bool softplus;
  double cap;  // 0 is none
  CIB_OPTIONS(first, softplus, cap)
};

struct RowTermsBackward {
  CIB_TENSORS(grad_matched, grad_others,  // an absent one is 0
              scores, mask, sums,         //
              grad_scores)                // may lie on `scores`
  int64_t first;
  bool softplus;
  double cap;
  CIB_OPTIONS(first, softplus, cap)
};

// The numbers are those of cibext/_bounds.py.
enum class Bound : int { Nwj, InfoNce, Mine, Jsd };

// A bound from the row terms of [N, M] scores. It writes `value` if that is present, and otherwise the two gradients.
struct RowBound {
  CIB_TENSORS(matched, others, mask,  // Real [N], Real [N], [M]
              value, grad_value,      // Real: scalars if `mean`, else [N], for each row's share
              grad_matched, grad_others)
  Bound bound;
  int64_t columns;
  bool mean;
  CIB_OPTIONS(bound, columns, mean)
};

// `a` has N rows, and `b` and `mask` have M >= N. The first N make the true pairs, and the rest further negatives.
struct BoundForward {
  CIB_TENSORS(a, b, weight, bias, mask, upper_v, upper_l, skl,  // the inputs
              value, loss,                                      // Real scalars
              stats,                                            // Real [3, N + 1]
              scores)  // Real [N, M], before the cap. Absent if too large to keep.
  Bound bound;
  double cap, beta;  // a cap of 0 is none
  CIB_OPTIONS(bound, cap, beta)

  // The loss takes the steps, and so has the bits, of the same sum in torch.
  template <class Real>
  CIB_INLINE void write(Real result) const {
    *elements<Real>(value) = result;
    if (!loss.present()) return;
    const Real sum = element<Real>(upper_v) + element<Real>(upper_l) - result + element<Real>(skl);
    *elements<Real>(loss) = sum * static_cast<Real>(beta);
  }
};

struct BoundBackward {
  CIB_TENSORS(grad_value, grad_loss,  // Real; an absent one is 0
              a, b, weight, bias, mask, stats, scores, grad_a, grad_b, grad_weight, grad_bias)
  Bound bound;
  double cap, beta;
  CIB_OPTIONS(bound, cap, beta)
};

// CPU only, and all float32: rows [N, D] and weight [O, D] give output [N, O]. `grad_rows` is always present.
struct LinearForward {
  CIB_TENSORS(rows, weight, output)
  CIB_OPTIONS()
};

struct LinearBackward {
  CIB_TENSORS(grad_output, rows, weight, grad_rows, grad_weight)
  CIB_OPTIONS()
};

// Which of a decoder's P positions are the image's and which the question's. See common/roles.h.
struct TokenRoles {
  CIB_TENSORS(ids, attention_mask, labels, question_mask,  // [P], with the rows end to end; all but ids may be absent
              cu_seqlens,                                  // [B + 1]; without it, the B samples are equally long
              known,             // int64: the visual ids, the ids of neither side, to_answer and to_question
              visual, question,  // bool [P]
              findings)          // int8 [B]: each sample's Findings
  int64_t visual_ids, other_ids, to_answer, to_question;  // their lengths in `known`
  int64_t closing;                                        // tokens of to_question that belong to the answer's turn
  bool shifted;                                           // a token's label lies one position before it
  CIB_OPTIONS(visual_ids, other_ids, to_answer, to_question, closing, shifted)
};

// The next three are the steps of a critic that fits itself (common/fitting.h). Their floating tensors are contiguous
// and float32, and they update their state in place.

// What the critic scores: N samples' mean tokens, folded, and then the Q rows of the queue, which the samples join.
struct CriticRows {
  CIB_TENSORS(mean_v, mean_l, paired,  // [N, Dv] or absent, [N, Dl], bool [N]
              queue, calls, drift,     // the state, or absent: [Q, Fl], int64 [Q], [Fl]
              rows_v, rows_l, mask)    // [N, Fv] or absent, [N + Q, Fl], bool [N + Q]; a masked row is 0
  CIB_OPTIONS()
};

// A bound with a two-layer critic of width H, and its gradients. N + Q is at most kMostFittedRows.
struct CriticGradient {
  CIB_TENSORS(rows_v, rows_l, mask, step,                // step is an int64 scalar
              weight_v, bias_v, weight_l, weight, bias,  // [H, Fv], [H], [H, Fl], [1, H], [1]
              value, grad_mean_v, grad_mean_l,           // a scalar; [N, Dv] and [N, Dl], or absent
              gradients)  // those of the five weights, end to end, then whether to take a step, and `step`
  Bound bound;
  double cap;
  CIB_OPTIONS(bound, cap)
};

// One step of Adam up `gradients`, whose place the weights from before the step then take.
struct CriticUpdate {
  CIB_TENSORS(gradients, step, weight_v, bias_v, weight_l, weight, bias,  //
              mean_0, mean_1, mean_2, mean_3, mean_4, square_0, square_1, square_2, square_3, square_4)
  double lr;
  CIB_OPTIONS(lr)
};

// The gradient that reaches a term: its own, and that of a loss in which it has this weight.
template <class Real>
CIB_INLINE Real upstream(const Tensor& grad_term, const Tensor& grad_loss, Real weight) {
  return element<Real>(grad_term) + element<Real>(grad_loss) * weight;
}

// Each kernel's name and struct.
#define CIB_KERNELS(X)                        \
  X(club_forward, ClubForward)                \
  X(club_backward, ClubBackward)              \
  X(l1out_forward, L1OutForward)              \
  X(l1out_backward, L1OutBackward)            \
  X(skl_forward, SklForward)                  \
  X(skl_backward, SklBackward)                \
  X(skl_pairs_forward, SklPairsForward)       \
  X(skl_pairs_backward, SklPairsBackward)     \
  X(token_terms_forward, TokenTermsForward)   \
  X(token_terms_backward, TokenTermsBackward) \
  X(scores_forward, ScoresForward)            \
  X(scores_backward, ScoresBackward)          \
  X(row_terms_forward, RowTermsForward)       \
  X(row_terms_backward, RowTermsBackward)     \
  X(row_bound, RowBound)                      \
  X(bound_forward, BoundForward)              \
  X(bound_backward, BoundBackward)            \
  X(token_roles, TokenRoles)                  \
  X(critic_rows, CriticRows)                  \
  X(critic_gradient, CriticGradient)          \
  X(critic_update, CriticUpdate)

#define CIB_CPU_KERNELS(X)         \
  CIB_KERNELS(X)                   \
  X(linear_forward, LinearForward) \
  X(linear_backward, LinearBackward)

// Each back end defines its list in its own namespace. A failure is thrown as std::runtime_error.
#define CIB_DECLARE_KERNEL(name, Args) void name(const Args&, const Context&);

namespace baseline {
CIB_CPU_KERNELS(CIB_DECLARE_KERNEL)
}
namespace avx2 {
CIB_CPU_KERNELS(CIB_DECLARE_KERNEL)
}
namespace avx512 {
CIB_CPU_KERNELS(CIB_DECLARE_KERNEL)
}
namespace cuda {
CIB_KERNELS(CIB_DECLARE_KERNEL)
// Null if this build can run on `device`; otherwise the runtime's reason why not.
const char* unusable_reason(int device);
}  // namespace cuda

}  // namespace cib
