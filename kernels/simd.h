// Vector types and elementary functions that compile to SIMD on any GCC or Clang target.
#pragma once
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

using i64 = int64_t;

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

typedef float vec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

// Sums over tokens are kept apart for each run of this many, so that no result depends on the
// number of threads. Mirrors ROWS in native.py.
constexpr i64 ROWS = 64;

// Below this many elements, waking a second thread costs more than it saves.
constexpr i64 PARALLEL = 8192;

inline vec& at(float* p) { return *reinterpret_cast<vec*>(p); }
inline const vec& at(const float* p) { return *reinterpret_cast<const vec*>(p); }

template <int N = LANES>
inline float lane_sum(const float* lanes) {
  if constexpr (N == 1) {
    return lanes[0];
  } else {
    typedef float half __attribute__((vector_size(N * 2)));
    half low, high;
    std::memcpy(&low, lanes, sizeof low);
    std::memcpy(&high, lanes + N / 2, sizeof high);
    low += high;
    return lane_sum<N / 2>(reinterpret_cast<const float*>(&low));
  }
}
inline float total(vec v) { return lane_sum(reinterpret_cast<const float*>(&v)); }

inline float dot(const float* a, const float* b, i64 n) {
  vec sums = {};
  i64 i = 0;
  for (; i + LANES <= n; i += LANES) sums += at(a + i) * at(b + i);
  float sum = total(sums);
  for (; i < n; i++) sum += a[i] * b[i];
  return sum;
}

template <class To, class From>
inline To bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// exp(x) = 2^n exp(r) with |r| <= ln(2)/2, to about 1e-7. Unlike libm's, it vectorises.
inline float fast_exp(float x) {
  x = x < -87.f ? -87.f : x;
  x = x > 88.f ? 88.f : x;
  float shifted = x * 1.44269504f + 12582912.f, n = shifted - 12582912.f;
  float r = x - n * 0.693359375f + n * 2.12194440e-4f;
  float p = 1 / 5040.f;
  p = p * r + 1 / 720.f;
  p = p * r + 1 / 120.f;
  p = p * r + 1 / 24.f;
  p = p * r + 1 / 6.f;
  p = p * r + 0.5f;
  p = p * r + 1.f;
  p = p * r + 1.f;
  return p * bits<float>((bits<uint32_t>(shifted) + 127) << 23);
}

inline float sigmoid(float x) { return 1.f / (1.f + fast_exp(-x)); }

// The series keeps the relative error small near 0, where the closed form cancels.
inline float fast_tanh(float x) {
  float s = x * x;
  float series = x * (1.f + s * (-1 / 3.f + s * (2 / 15.f + s * (-17 / 315.f + s * (62 / 2835.f)))));
  float closed = 1.f - 2.f / (fast_exp(2.f * x) + 1.f);
  return s < 0.0625f ? series : closed;
}

// Decayed states and far attention weights reach the subnormal range, where x86 is very slow.
struct FlushSubnormals {
#ifdef __SSE__
  unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};
