// Kernels with one known fault each, to show that the emulator finds it. Usage: faults NAME; prints the outcome.
#include <cstdio>
#include <map>
#include <vector>

#include "cuda/launch.h"
#include "cuda/pack.h"

using namespace cib::cuda;

namespace {

constexpr int kThreads = 64;
using Values = cib::Array<float, kThreads>;

// Each kernel should leave 1 in every element.
template <int Writer, bool Barrier>
__global__ void broadcast(float* out) {
  auto& values = shared_memory<Values>();
  if (thread_index() == Writer) values[0] = 1;
  if (Barrier) __syncthreads();
  out[thread_index()] = values[0];
}

__global__ void divergent_shuffle(float* out) { out[thread_index()] = lane_index() < 16 ? warp_sum(1.0f) / kWarp : 1; }

__global__ void divergent_barrier(float* out) {
  if (warp_index() == 0) __syncthreads();
  out[thread_index()] = 1;
}

__global__ void misaligned_load(float* out) { out[thread_index()] = 1 + __ldg(reinterpret_cast<uint4*>(out + 1)).x; }

__global__ void misaligned_store(float* out) { __stwb(reinterpret_cast<uint4*>(out + 2), uint4{}); }

__global__ void shared_overrun(float* out) {
  out[thread_index()] = shared_memory<cib::Array<float, 2 * kThreads>>()[thread_index() + 1] = 1;
}

}  // namespace

int main(int, char** argv) {
  const Grid fitting{1, kThreads, sizeof(Values)};
  const std::map<std::string, std::pair<void (*)(float*), Grid>> cases{
      {"none", {broadcast<0, true>, fitting}},
      {"no_barrier_after_first", {broadcast<0, false>, fitting}},
      {"no_barrier_after_last", {broadcast<kThreads - 1, false>, fitting}},
      {"unwritten_shared", {broadcast<-1, true>, fitting}},
      {"divergent_shuffle", {divergent_shuffle, fitting}},
      {"divergent_barrier", {divergent_barrier, fitting}},
      {"misaligned_load", {misaligned_load, fitting}},
      {"misaligned_store", {misaligned_store, fitting}},
      {"shared_overrun", {shared_overrun, fitting}},
      {"too_many_threads", {broadcast<0, true>, {1, 2048, sizeof(Values)}}},
      {"too_many_blocks", {broadcast<0, true>, {int64_t{1} << 31, kThreads, sizeof(Values)}}},
      {"too_much_shared", {broadcast<0, true>, {1, kThreads, 64 * 1024}}},
  };
  const auto& [kernel, grid] = cases.at(argv[1]);
  const cib::Context context{};
  std::vector<float> out(kThreads);
  try {
    Launcher(context).launch(kernel, grid, out.data());
    std::puts(out == std::vector<float>(kThreads, 1) ? "right" : "wrong");
  } catch (const std::runtime_error& error) {
    std::puts(error.what());
  }
}
