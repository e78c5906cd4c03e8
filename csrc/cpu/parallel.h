// Threads and scratch memory. A task's result never depends on which thread runs it, or on how many there are.
#pragma once

#include <algorithm>
#include <memory>

#include "cpu/simd.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace cib::CIB_ISA {
namespace {

// Calls body(task, thread) for every task. `work` is roughly the number of elements that all tasks touch.
// The body must not throw, so its scratch is allocated beforehand.
template <class Body>
void parallel_for([[maybe_unused]] const Context& context, int64_t tasks, [[maybe_unused]] double work, Body body) {
#ifdef _OPENMP
  if (context.threads > 1 && tasks > 1 && work >= 32768) {
    const int64_t chunk = std::max<int64_t>(1, tasks / (16 * context.threads));
    // Always the whole team: a smaller one makes OpenMP end threads that torch's next op must start again.
#pragma omp parallel for num_threads(context.threads) schedule(dynamic, chunk)
    for (int64_t task = 0; task < tasks; ++task) body(task, omp_get_thread_num()), finish_streams();
    return;
  }
#endif
  for (int64_t task = 0; task < tasks; ++task) body(task, 0);
  finish_streams();
}

// A team of one thread, for the code in common/ that a CUDA block runs together. See `Team` in cuda/block.h.
struct Alone {
  static int index() { return 0; }
  static int size() { return 1; }
  static double sum(double x) { return x; }
  static double max(double x) { return x; }
  static int64_t max_before(int64_t) { return -1; }
  template <class Values>
  static Values minima(Values x) {
    return x;
  }
};

// Uninitialised, aligned memory in `parts` equal parts, usually one per thread.
template <class Item>
class Scratch {
 public:
  explicit Scratch(int64_t items, int64_t parts = 1)
      : lines_((items * sizeof(Item) + sizeof(Line) - 1) / sizeof(Line)), memory_(new Line[lines_ * parts]) {}

  Item* get(int64_t part = 0) const { return reinterpret_cast<Item*>(memory_.get() + part * lines_); }

 private:
  struct alignas(64) Line {
    unsigned char bytes[64];
  };
  int64_t lines_;
  std::unique_ptr<Line[]> memory_;
};

}  // namespace
}  // namespace cib::CIB_ISA
