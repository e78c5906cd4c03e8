// What this x86-64 processor is, and which back ends it can run.
#pragma once

namespace cib {

inline bool is_amd() { return __builtin_cpu_is("amd"); }

inline bool runs_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

inline bool runs_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
}

}  // namespace cib
