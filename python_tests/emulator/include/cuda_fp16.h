#pragma once

#include <cuda_runtime.h>

struct __half {
  unsigned short bits;
};

inline __half __ushort_as_half(unsigned short bits) { return {bits}; }
inline unsigned short __half_as_ushort(__half x) { return x.bits; }

inline float __half2float(__half x) {
  const int exponent = x.bits >> 10 & 31, fraction = x.bits & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                     : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                    : ldexpf(fraction, -24);
  return x.bits >> 15 ? -size : size;
}

inline __half __float2half_rn(float x) {
  const int sign = signbit(x) ? 0x8000 : 0;
  if (!isfinite(x) || fabsf(x) >= 65520) return {static_cast<unsigned short>(sign | (isnan(x) ? 0x7e00 : 0x7c00))};
  const int exponent = fabsf(x) < 0x1p-14f ? -14 : ilogbf(x);
  const int units =
      static_cast<int>(rintf(ldexpf(fabsf(x), 10 - exponent)));  // its leading 1 carries into the exponent
  return {static_cast<unsigned short>(sign | ((exponent + 14) * 1024 + units))};
}
