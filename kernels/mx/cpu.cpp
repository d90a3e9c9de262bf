#include "simd.h"

extern "C" void round_mx(i64 blocks, i64 mantissa_bits, i64 min_exponent, i64 max_exponent,
                         float largest, i64 round_up, const float* x, float* y) {
  const int32_t lowest = (min_exponent + 127) << 23, shift = (23 - mantissa_bits) << 23;
#pragma omp parallel for if (blocks * 32 > PARALLEL)
  for (i64 p = 0; p < blocks * 32; p += 32) {
    int32_t top = 0;
#pragma omp simd reduction(max : top)
    for (i64 i = p; i < p + 32; i++) top = std::max(top, bits<int32_t>(x[i]) & 0x7fffffff);
    const int32_t biased = std::max<int32_t>(((top + round_up) >> 23) - max_exponent, 0);
    const float inverse = bits<float>((254 - biased) << 23), scale = 1.f / inverse;
#pragma omp simd
    for (i64 i = p; i < p + 32; i++) {
      float magnitude = std::fabs(x[i]) * inverse;
      magnitude = magnitude > largest ? largest : magnitude;
      // Adding a number whose last bit is one step of the element rounds to nearest, ties to even.
      const int32_t exponent = bits<int32_t>(magnitude) & 0x7f800000;
      const float rounder = bits<float>((exponent < lowest ? lowest : exponent) + shift);
      y[i] = std::copysign(((magnitude + rounder) - rounder) * scale, x[i]);
    }
  }
}
