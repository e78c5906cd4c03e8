// What Python hands to a back end: one plain struct per kernel. No torch header is involved.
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

#ifdef __CUDACC__
#define CIB_INLINE __host__ __device__ __forceinline__
#else
#define CIB_INLINE inline __attribute__((always_inline))
#endif

namespace cib {

// Masks arrive as integers of 1, 2, 4 or 8 bytes; only zero against nonzero matters.
enum class DType : int { Absent, F16, BF16, F32, F64, I8, I16, I32, I64 };

// Axes are aligned to the right: [N, D] arrives as [1, N, D], and a missing axis has size 1 and stride 0.
struct Tensor {
  void* data;
  DType dtype;
  int64_t size[3];
  int64_t stride[3];  // in elements

  CIB_INLINE bool present() const { return dtype != DType::Absent; }
};

// Whether row `row` of group `group` is real under a [G, N] or [N] mask.
CIB_INLINE bool is_real(const Tensor& mask, int64_t group, int64_t row) {
  const int64_t at = group * mask.stride[1] + row * mask.stride[2];
  switch (mask.dtype) {
    case DType::I8: return static_cast<const int8_t*>(mask.data)[at] != 0;
    case DType::I16: return static_cast<const int16_t*>(mask.data)[at] != 0;
    case DType::I32: return static_cast<const int32_t*>(mask.data)[at] != 0;
    case DType::I64: return static_cast<const int64_t*>(mask.data)[at] != 0;
    default: return true;
  }
}

struct Context {
  int threads;   // CPU
  int device;    // CUDA
  void* stream;  // CUDA
  // CUDA: uninitialised scratch from torch's allocator, ordered on `stream` and valid until the kernel call returns.
  void* (*allocate)(void* owner, size_t bytes);
  void* owner;
};

// In the Gaussian kernels `value` is [G], or a scalar if `mean`, and `grad` is shaped like it, so that
// grad[g * grad.stride[2]] serves both. `scale` is the weight of each real row of a group in the value:
// 1 / n, divided by the number of groups that count if `mean`, and 0 for a group that does not count.
// `scale`, `stats`, `weights` and `scores` pass from a back end's forward kernel to its own backward kernel.

struct ClubForward {
  Tensor t, mu, logvar, mask;
  bool mean;
  Tensor value, scale;  // Real; scale is [G]
  Tensor stats;         // Real [G, S, D]: S is 5 with logvar, else 4 with mu, else 2
};

struct ClubBackward {
  Tensor grad, t, mu, logvar, mask, scale, stats;
  Tensor grad_t, grad_mu, grad_logvar;
};

struct L1OutForward {
  Tensor t, mu, logvar, mask;
  bool mean;
  Tensor value, scale;  // Real; scale is [G]
  Tensor stats;         // float64 [G, N]: each row's logsumexp over the other rows
  Tensor weights;       // Real [G, N, N]: the softmax over the other rows. Absent if too large to keep.
};

struct L1OutBackward {
  Tensor grad, t, mu, logvar, mask, scale, stats, weights;
  Tensor grad_t, grad_mu, grad_logvar;
};

struct SklForward {
  Tensor mu_p, logvar_p, mu_q, logvar_q, mask;
  bool mean;
  Tensor value, scale;  // Real; scale is [G]
};

struct SklBackward {
  Tensor grad, mu_p, logvar_p, mu_q, logvar_q, mask, scale;
  Tensor grad_mu_p, grad_logvar_p, grad_mu_q, grad_logvar_q;
};

struct SklPairsForward {
  Tensor mu_p, logvar_p, mu_q, logvar_q, mask_p, mask_q;
  bool mean;
  Tensor value, scale;  // Real; scale is [G, 2]: for the rows of p, then of q
  Tensor stats;         // Real [G, S, D]: S is 15 with either logvar, else 4
};

struct SklPairsBackward {
  Tensor grad, mu_p, logvar_p, mu_q, logvar_q, mask_p, mask_q, scale, stats;
  Tensor grad_mu_p, grad_logvar_p, grad_mu_q, grad_logvar_q;
};

// Everything that the default loss needs from the tokens, in one pass.
struct TokenTermsForward {
  Tensor t_v, t_l, mask_v, mask_l;
  Tensor upper_v, upper_l, skl;  // Real scalars; skl is 0 if the widths differ
  Tensor mean_v, mean_l;         // Real [B, Dv], [B, Dl]; 0 for a side without real rows
  Tensor paired;                 // bool [B]: both sides have a real row
  Tensor scale;                  // Real [B, 2, 3]: per side, a row's weight in the mean, the upper bound and skl
  Tensor stats_v, stats_l;       // Real [B, 2, Dv], [B, 2, Dl]
};

struct TokenTermsBackward {
  Tensor grad_upper_v, grad_upper_l, grad_skl, grad_mean_v, grad_mean_l;  // Real; an absent one is 0
  Tensor t_v, t_l, mask_v, mask_l, scale, stats_v, stats_l;
  Tensor grad_t_v, grad_t_l;
};

struct ScoresForward {
  Tensor a, b, weight, bias;  // [N, H], [M, H], [H], one element or absent
  Tensor scores;              // Real [N, M]
};

struct ScoresBackward {
  Tensor grad, a, b, weight, bias;  // grad is Real [N, M]
  Tensor grad_a, grad_b, grad_weight, grad_bias;
};

enum class Bound : int { Nwj, InfoNce, Mine, Jsd };

struct BoundForward {
  Tensor a, b, weight, bias, mask;
  Bound bound;
  double cap;     // 0 for none
  Tensor value;   // Real scalar
  Tensor stats;   // Real [3, N + 1]
  Tensor scores;  // Real [N, N], before the cap. Absent if too large to keep.
};

struct BoundBackward {
  Tensor grad, a, b, weight, bias, mask;
  Bound bound;
  double cap;
  Tensor stats, scores;
  Tensor grad_a, grad_b, grad_weight, grad_bias;
};

// Each kernel's name, struct and number of fields.
#define CIB_KERNELS(X)                            \
  X(club_forward, ClubForward, 8)                 \
  X(club_backward, ClubBackward, 10)              \
  X(l1out_forward, L1OutForward, 9)               \
  X(l1out_backward, L1OutBackward, 11)            \
  X(skl_forward, SklForward, 8)                   \
  X(skl_backward, SklBackward, 11)                \
  X(skl_pairs_forward, SklPairsForward, 10)       \
  X(skl_pairs_backward, SklPairsBackward, 13)     \
  X(token_terms_forward, TokenTermsForward, 13)   \
  X(token_terms_backward, TokenTermsBackward, 14) \
  X(scores_forward, ScoresForward, 5)             \
  X(scores_backward, ScoresBackward, 9)           \
  X(bound_forward, BoundForward, 10)              \
  X(bound_backward, BoundBackward, 14)

// Each back end defines all of these in its own namespace. A failure is thrown as std::runtime_error.
#define CIB_DECLARE_KERNEL(name, Args, fields) void name(const Args&, const Context&);

namespace baseline {
CIB_KERNELS(CIB_DECLARE_KERNEL)
}
namespace avx2 {
CIB_KERNELS(CIB_DECLARE_KERNEL)
}
namespace avx512 {
CIB_KERNELS(CIB_DECLARE_KERNEL)
}
namespace cuda {
CIB_KERNELS(CIB_DECLARE_KERNEL)
// Null if this build can run on `device`; otherwise the runtime's reason why not.
const char* unusable_reason(int device);
}  // namespace cuda

}  // namespace cib
