// Runs a grid on the CPU: one block at a time, each thread a fibre that runs until it must wait for others.
//
// A warp runs from one barrier to the next before another starts, which is the widest skew that a GPU allows. The
// emulator is stricter than CUDA: all lanes must meet at the same shuffle, and all threads at the same barrier.
// The environment is read at each launch:
//   CIBEXT_EMULATOR_ORDER  of blocks, warps and lanes: forward (the default), reverse or shuffled
//   CIBEXT_EMULATOR_CARD   tiny: one multiprocessor and small panels, so that small inputs take large inputs' paths
//   CIBEXT_EMULATOR_LOG    a file that gets "device stream blocks threads" for each launch; nothing is run
//   CIBEXT_EMULATOR_RAN    a file that gets each kernel's address in the module, when it first runs
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <numeric>
#include <random>
#include <set>
#include <string_view>
#include <vector>

constexpr size_t kSharedBytes = 48 * 1024;

dim3 threadIdx, blockIdx, blockDim;
uint4 cib_shared_memory[kSharedBytes / sizeof(uint4) + 64];

extern "C" __attribute__((weak)) void __asan_poison_memory_region(const volatile void*, size_t);
extern "C" __attribute__((weak)) void __asan_unpoison_memory_region(const volatile void*, size_t);

namespace emulator {
namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024;
// The odd size spreads the tops of the stacks over the cache's sets.
constexpr size_t kStackBytes = 64 * 1024 + 320;

enum class State { Done, AtExchange, AtBarrier };

struct Stop {
  State state;
  int line;
  bool operator!=(const Stop& other) const { return state != other.state || line != other.line; }
};

struct Fibre {
  void* context[5];
  bool started;
  Stop stop;
};

Fibre fibres[kMaxThreads];
void* scheduler[5];
const std::function<void()>* body;
uint64_t given[kWarp], exchanged[kWarp + 1];  // the last is the ballot
const char* failure;
thread_local const char* last_failure = "";
thread_local int current_device = 0;

bool setting_is(const char* name, std::string_view value) {
  const char* setting = std::getenv(name);
  return setting && setting == value;
}

// swapcontext would make a system call at every switch.
[[noreturn]] __attribute__((noinline)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) void switch_to(void** to, void** from) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void wait(Stop stop) {
  Fibre& fibre = fibres[threadIdx.x];
  fibre.stop = stop;
  switch_to(scheduler, fibre.context);
}

void fibre_main() {
  for (;;) {
    (*body)();
    wait({State::Done, 0});
  }
}

__attribute__((noinline)) void start(unsigned thread) {
  static char* const stacks = static_cast<char*>(
      mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = stacks + thread * kStackBytes;
  context.uc_stack.ss_size = kStackBytes;
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(context.uc_stack.ss_sp, kStackBytes);
  makecontext(&context, fibre_main, 0);
  fibres[thread].started = true;
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

std::vector<unsigned> in_order(unsigned count) {
  static std::minstd_rand random;
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (setting_is("CIBEXT_EMULATOR_ORDER", "reverse")) std::reverse(order.begin(), order.end());
  if (setting_is("CIBEXT_EMULATOR_ORDER", "shuffled")) std::shuffle(order.begin(), order.end(), random);
  return order;
}

// To its next barrier, or its end.
Stop run_warp(unsigned warp, const std::vector<unsigned>& lanes) {
  const Fibre* first = fibres + warp * kWarp;
  for (;;) {
    for (const unsigned lane : lanes) {
      threadIdx.x = warp * kWarp + lane;
      first[lane].started ? switch_to(fibres[threadIdx.x].context, scheduler) : start(threadIdx.x);
      if (failure) return {};
    }
    uint64_t ballot = 0;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      if (first[lane].stop != first->stop) {
        failure = "the lanes of a warp diverged at a shuffle, a ballot or a barrier";
        return {};
      }
      exchanged[lane] = given[lane];
      ballot |= (given[lane] & 1) << lane;
    }
    exchanged[kWarp] = ballot;
    if (first->stop.state != State::AtExchange) return first->stop;
  }
}

void run_block(const std::vector<unsigned>& warps, const std::vector<unsigned>& lanes) {
  do {
    for (const unsigned warp : warps) {
      const Stop stop = run_warp(warp, lanes);
      if (failure) return;
      if (stop != fibres[warps[0] * kWarp].stop) {
        failure = "the warps of a block diverged at a barrier";
        return;
      }
    }
  } while (fibres[0].stop.state != State::Done);
}

void run_grid(const cudaLaunchConfig_t& config) {
  // All ones are NaN in every floating type, so whatever reads shared memory before it is written shows.
  auto* const shared = reinterpret_cast<unsigned char*>(cib_shared_memory);
  auto *const unused = shared + config.dynamicSmemBytes, *const end = shared + sizeof(cib_shared_memory);
  std::fill(unused, end, 0xff);
  if (__asan_poison_memory_region) __asan_poison_memory_region(unused, end - unused);
  blockDim = config.blockDim;
  const auto lanes = in_order(kWarp);
  for (const unsigned block : in_order(config.gridDim.x)) {
    blockIdx.x = block;
    std::fill(shared, unused, 0xff);
    run_block(in_order(blockDim.x / kWarp), lanes);
    if (failure) break;
  }
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(unused, end - unused);
  if (unused[0] != 0xff || std::memcmp(unused, unused + 1, end - unused - 1) != 0) {
    failure = "shared memory was written past the size that the launch asked for";
  }
}

const char* invalid(const cudaLaunchConfig_t& config) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.y != 1 || grid.z != 1 || block.y != 1 || block.z != 1 || block.x % kWarp != 0) {
    return "the emulator runs whole warps in one dimension";
  }
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > kMaxThreads) return "invalid configuration";
  return config.dynamicSmemBytes > kSharedBytes ? "too much shared memory" : nullptr;
}

void note_first_run(const void* kernel) {
  static std::set<const void*> ran;
  const char* path = std::getenv("CIBEXT_EMULATOR_RAN");
  Dl_info module;
  if (!path || !ran.insert(kernel).second || !dladdr(kernel, &module)) return;
  std::ofstream(path, std::ios::app) << static_cast<const char*>(kernel) - static_cast<char*>(module.dli_fbase) << '\n';
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, const std::function<void()>& thread) {
  static std::mutex one_grid;
  const std::lock_guard<std::mutex> lock(one_grid);
  failure = invalid(config);
  if (const char* path = std::getenv("CIBEXT_EMULATOR_LOG"); path && !failure) {
    FILE* log = std::fopen(path, "a");
    if (!log) std::abort();
    std::fprintf(log, "%d %zu %u %u\n", current_device, reinterpret_cast<size_t>(config.stream), config.gridDim.x,
                 config.blockDim.x);
    std::fclose(log);
  } else if (!failure) {
    note_first_run(kernel);
    body = &thread;
    run_grid(config);
  }
  if (!failure) return cudaSuccess;
  for (Fibre& fibre : fibres) fibre.started = false;  // abandoned in the middle of a kernel
  last_failure = failure;
  return cudaErrorLaunchFailure;
}

int64_t panel_bytes() { return setting_is("CIBEXT_EMULATOR_CARD", "tiny") ? 16 << 10 : 128 << 20; }

void fail(const char* reason) {
  failure = reason;
  jump(scheduler);
}

void barrier(int line) { wait({State::AtBarrier, line}); }

const uint64_t* exchange(unsigned mask, uint64_t value, int line) {
  if (mask != 0xffffffffu) fail("the emulator shuffles whole warps");
  given[threadIdx.x % kWarp] = value;
  wait({State::AtExchange, line});
  return exchanged;
}

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t) { return emulator::last_failure; }

cudaError_t cudaGetDevice(int* device) {
  *device = emulator::current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  emulator::current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = emulator::setting_is("CIBEXT_EMULATOR_CARD", "tiny") ? 1 : 132;
  return cudaSuccess;
}
