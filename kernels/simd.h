// Vector types and elementary functions that compile to SIMD on any GCC or Clang target.
#pragma once
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>
#include <utility>
#include <vector>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

using i64 = int64_t;

// Left to the compiler, which stops inlining in a large unit, a call would make its loop scalar.
#define INLINE [[gnu::always_inline]] inline

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

typedef float vec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

// A vector that straddles two cache lines loads at half the speed.
template <class T>
struct Aligned {
  using value_type = T;
  Aligned() = default;
  template <class U>
  Aligned(const Aligned<U>&) {}
  T* allocate(size_t n) { return static_cast<T*>(operator new(n * sizeof(T), std::align_val_t(64))); }
  void deallocate(T* p, size_t) { operator delete(p, std::align_val_t(64)); }
  bool operator==(const Aligned&) const { return true; }
  bool operator!=(const Aligned&) const { return false; }
};
using Floats = std::vector<float, Aligned<float>>;

// Sums over tokens are kept apart for each run of this many, so that no result depends on the
// number of threads. Mirrors ROWS in native.py.
constexpr i64 ROWS = 64;

// Below this many elements, waking a second thread costs more than it saves.
constexpr i64 PARALLEL = 8192;

INLINE vec& at(float* p) { return *reinterpret_cast<vec*>(p); }
INLINE const vec& at(const float* p) { return *reinterpret_cast<const vec*>(p); }

template <int N = LANES>
INLINE float lane_sum(const float* lanes) {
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
INLINE float total(vec v) { return lane_sum(reinterpret_cast<const float*>(&v)); }

// Every other lane of a and then of b, from lane FIRST on.
template <int FIRST, int... I>
INLINE vec alternate(vec a, vec b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * I + FIRST)...);
#else
  typedef int32_t lanes __attribute__((vector_size(LANES * 4)));
  return __builtin_shuffle(a, b, lanes{(2 * I + FIRST)...});
#endif
}
INLINE vec evens(vec a, vec b) { return alternate<0>(a, b, std::make_integer_sequence<int, LANES>{}); }
INLINE vec odds(vec a, vec b) { return alternate<1>(a, b, std::make_integer_sequence<int, LANES>{}); }

// Lane i is the total of the i-th of LANES vectors, at a third of the cost of taking each alone.
template <int N = LANES>
INLINE vec totals(const float* vectors) {
  if constexpr (N == 1) {
    return at(vectors);
  } else {
    const vec a = totals<N / 2>(vectors), b = totals<N / 2>(vectors + N / 2 * LANES);
    return evens(a, b) + odds(a, b);
  }
}

// to[n, m] = from[m, n]^T. Each round of `evens` and `odds` rotates an element's index by one bit.
inline void transpose(i64 m, i64 n, const float* from, i64 ld_from, float* to, i64 ld_to) {
  const i64 rows = m / LANES * LANES, columns = n / LANES * LANES;
  for (i64 i = 0; i < rows; i += LANES)
    for (i64 j = 0; j < columns; j += LANES) {
      vec a[LANES], b[LANES];
#pragma GCC unroll 16
      for (int r = 0; r < LANES; r++) a[r] = at(from + (i + r) * ld_from + j);
#pragma GCC unroll 4
      for (int round = 1; round < LANES; round *= 2) {
#pragma GCC unroll 8
        for (int r = 0; r < LANES / 2; r++) {
          b[r] = evens(a[2 * r], a[2 * r + 1]);
          b[r + LANES / 2] = odds(a[2 * r], a[2 * r + 1]);
        }
#pragma GCC unroll 16
        for (int r = 0; r < LANES; r++) a[r] = b[r];
      }
#pragma GCC unroll 16
      for (int r = 0; r < LANES; r++) at(to + (j + r) * ld_to + i) = a[r];
    }
  for (i64 i = 0; i < m; i++)
    for (i64 j = i < rows ? columns : 0; j < n; j++) to[j * ld_to + i] = from[i * ld_from + j];
}

INLINE float dot(const float* a, const float* b, i64 n) {
  vec sums = {};
  i64 i = 0;
  for (; i + LANES <= n; i += LANES) sums += at(a + i) * at(b + i);
  float sum = total(sums);
  for (; i < n; i++) sum += a[i] * b[i];
  return sum;
}

template <class To, class From>
INLINE To bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// exp(x) = 2^n exp(r) with |r| <= ln(2)/2, to about 1e-7. Unlike libm's, it vectorises.
INLINE float fast_exp(float x) {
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

INLINE float sigmoid(float x) { return 1.f / (1.f + fast_exp(-x)); }

// The series keeps the relative error small near 0, where the closed form cancels.
INLINE float fast_tanh(float x) {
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
