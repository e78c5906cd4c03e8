// The host's side of a kernel call: the device, the stream, scratch memory and checked launches.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <tuple>

#include "common/kernels.h"

// The most that one panel of a pair matrix may take. The emulator lowers it, so that small inputs span several.
#ifndef CIB_PANEL_BYTES
#define CIB_PANEL_BYTES (int64_t{128} << 20)
#endif

namespace cib::cuda {

inline void check(cudaError_t error, const char* what) {
  if (error != cudaSuccess) throw std::runtime_error(std::string("cibext: ") + what + ": " + cudaGetErrorString(error));
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "reading the current CUDA device");
    if (previous_ != device_) check(cudaSetDevice(device_), "selecting the CUDA device");
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int device_, previous_ = 0;
};

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
};

class Launcher {
 public:
  explicit Launcher(const Context& context) : context_(context), guard_(context.device) {
    check(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, context.device),
          "counting multiprocessors");
    if (context.threads) multiprocessors_ = context.threads;
  }

  int64_t multiprocessors() const { return multiprocessors_; }

  // Uninitialised arrays of `counts` elements, cut from one allocation because each is a call into Python.
  template <class... T, class... Count>
  std::tuple<T*...> scratch(Count... counts) const {
    const auto padded = [](size_t bytes) { return (bytes + 15) / 16 * 16; };
    const size_t total = (padded(counts * sizeof(T)) + ...);
    char* next = total ? static_cast<char*>(context_.allocate(context_.owner, total)) : nullptr;
    const auto take = [&](size_t bytes) {
      next += padded(bytes);
      return static_cast<void*>(next - padded(bytes));
    };
    return {static_cast<T*>(take(counts * sizeof(T)))...};
  }

  // Grids have one axis: the other two end at 65,535.
  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), Grid grid, const Parameters&... arguments) const {
    if (grid.blocks == 0) return;
    if (grid.blocks > INT32_MAX) throw std::runtime_error("cibext: the input needs more than 2^31 - 1 CUDA blocks");
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
    config.blockDim = dim3(grid.threads);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = static_cast<cudaStream_t>(context_.stream);
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a CUDA kernel");
  }

 private:
  const Context& context_;
  DeviceGuard guard_;
  int multiprocessors_ = 0;
};

// Calls f with a zero of the type in which to compute on `like`.
template <class F>
void with_real(const Tensor& like, F f) {
  if (like.dtype == DType::F64) return f(0.0);
  f(0.0f);
}

// How many rows of `columns` entries make a panel: whole tiles, and at least one.
inline int64_t panel_rows(int64_t rows, int64_t columns, int64_t entry_bytes) {
  constexpr int64_t tile = 64;
  const int64_t fit = CIB_PANEL_BYTES / (std::max<int64_t>(columns, 1) * entry_bytes);
  return fit >= rows ? rows : std::min(rows, std::max(tile, fit / tile * tile));
}

}  // namespace cib::cuda
