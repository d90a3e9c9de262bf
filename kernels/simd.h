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

// Calls work(thread, threads) on each thread. OpenMP makes a system call even for a team of one.
template <class F>
INLINE void on_threads(bool worth_it, F work) {
  if (!worth_it || omp_get_max_threads() == 1) return work(0, 1);
#pragma omp parallel
  work(omp_get_thread_num(), omp_get_num_threads());
}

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

// The lanes of a and then of b that have SIDE in one bit of their index; the rounds N = 2, 4, ...
// LANES take each bit once. AVX is slow to cross a vector's halves, so only its last round does.
template <int N, int SIDE, int... I>
INLINE vec alternate(vec a, vec b, std::integer_sequence<int, I...>) {
  constexpr auto source = [](int i) {
    if (LANES != 8) return 2 * i + SIDE;
    return N == 8 ? i / 4 * 8 + 4 * SIDE + i % 4 : i / 4 * 4 + i % 4 / 2 * 8 + i % 2 * 2 + SIDE;
  };
#ifdef __clang__
  return __builtin_shufflevector(a, b, source(I)...);
#else
  typedef int32_t lanes __attribute__((vector_size(LANES * 4)));
  constexpr lanes sources = {source(I)...};
  return __builtin_shuffle(a, b, sources);
#endif
}
template <int N, int SIDE>
INLINE vec alternate(vec a, vec b) {
  return alternate<N, SIDE>(a, b, std::make_integer_sequence<int, LANES>{});
}

// Lane i is the total of the i-th of LANES vectors, at a third of the cost of taking each alone.
template <int N = LANES>
INLINE vec totals(const float* vectors) {
  if constexpr (N == 1) {
    return at(vectors);
  } else {
    const vec a = totals<N / 2>(vectors), b = totals<N / 2>(vectors + N / 2 * LANES);
    return alternate<N, 0>(a, b) + alternate<N, 1>(a, b);
  }
}

// Each round swaps one bit of an element's row with one of its column.
template <int N = 2>
INLINE void transpose(vec (&rows)[LANES]) {
  vec next[LANES];
#pragma GCC unroll 8
  for (int r = 0; r < LANES / 2; r++) {
    next[r] = alternate<N, 0>(rows[2 * r], rows[2 * r + 1]);
    next[r + LANES / 2] = alternate<N, 1>(rows[2 * r], rows[2 * r + 1]);
  }
#pragma GCC unroll 16
  for (int r = 0; r < LANES; r++) rows[r] = next[r];
  if constexpr (N < LANES) transpose<2 * N>(rows);
}

// to[n, m] = from[m, n]^T
inline void transpose(i64 m, i64 n, const float* from, i64 ld_from, float* to, i64 ld_to) {
  const i64 rows = m / LANES * LANES, columns = n / LANES * LANES;
  for (i64 i = 0; i < rows; i += LANES)
    for (i64 j = 0; j < columns; j += LANES) {
      vec a[LANES];
#pragma GCC unroll 16
      for (int r = 0; r < LANES; r++) a[r] = at(from + (i + r) * ld_from + j);
      transpose(a);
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

// Written so that GCC makes no separate copies of what follows for the two ends. NaN stays NaN.
INLINE float clamp(float x, float most) {
  const float size = std::fabs(x);
  return std::copysign(bits<float>(size > most ? bits<int32_t>(most) : bits<int32_t>(size)), x);
}

// exp(x) = 2^n exp(r) with |r| <= ln(2)/2, to about 1e-7. Unlike libm's, it vectorises.
INLINE float fast_exp(float x) {
  x = clamp(x, 87.f);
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

// Lambert's x / (1 + x² / (3 + x² / (5 + ... x² / 25))), multiplied out. Past 9, tanh is 1 in fp32.
INLINE float fast_tanh(float x) {
  constexpr float ABOVE[] = {1.26488556e-13f, 5.17970635e-10f, 3.22868363e-07f,
                             6.62525880e-05f, 5.21739130e-03f, 1.46666667e-01f};
  constexpr float BELOW[] = {1.15104586e-11f, 1.51938053e-08f, 5.23046747e-06f,
                             6.62525880e-04f, 3.18840580e-02f, 4.80000000e-01f};
  x = clamp(x, 9.f);
  const float s = x * x;
  float above = ABOVE[0], below = BELOW[0];
#pragma GCC unroll 5
  for (int i = 1; i < 6; i++) above = above * s + ABOVE[i], below = below * s + BELOW[i];
  return x * (above * s + 1.f) / (below * s + 1.f);
}

// Decayed states and far attention weights reach the subnormal range, where x86 is very slow.
struct FlushSubnormals {
#ifdef __SSE__
  unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};
