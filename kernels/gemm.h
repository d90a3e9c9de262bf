// A single-threaded matrix product. Each output sums over k in order, so a row's result does not
// depend on the rows beside it: a token gets the same bits in any batch.
#pragma once
#include "simd.h"
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

// One of the two strides is 1.
struct Strided {
  const float* data;
  i64 row, column;
  const float* operator()(i64 i, i64 j) const { return data + i * row + j * column; }
  Strided from(i64 i, i64 j) const { return {(*this)(i, j), row, column}; }
};

// A format says how many steps of k share a 32-bit word, and how words are made and multiplied.
struct Fp32 {
  static constexpr i64 STEPS = 1;
  INLINE static vec fma(vec sums, float a, vec b) { return sums + a * b; }
  // Words from n floats that lie along k.
  static void along(const float* from, i64 n, float* to) { across(from, 0, 1, n, to); }
  // A row of words from `steps` rows of n floats.
  static void across(const float* from, i64, i64, i64 n, float* to) {
    i64 j = 0;
    for (; j + LANES <= n; j += LANES) at(to + j) = at(from + j);
    for (; j < n; j++) to[j] = from[j];
  }
};

#ifdef __AVX512BF16__
// Operands are rounded as they are packed. Sums and results stay in fp32.
struct Bf16 {
  static constexpr i64 STEPS = 2;
  INLINE static __mmask16 first(i64 n) { return (1u << std::clamp<i64>(n, 0, 16)) - 1; }
  INLINE static __m512 load(const float* from, i64 n) { return _mm512_maskz_loadu_ps(first(n), from); }
  INLINE static vec fma(vec sums, float a, vec b) {
    return _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_ps(a), (__m512bh)b);
  }
  static void along(const float* from, i64 n, float* to) {
    for (i64 k = 0; k < n; k += 32)
      at(to + k / 2) = (vec)_mm512_cvtne2ps_pbh(load(from + k + 16, n - k - 16), load(from + k, n - k));
  }
  static void across(const float* from, i64 ld, i64 steps, i64 n, float* to) {
    const __m512i woven = _mm512_add_epi32(
        _mm512_mullo_epi32(_mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15),
                           _mm512_set1_epi32(0x10001)),
        _mm512_set1_epi32(16 << 16));
    for (i64 j = 0; j < n; j += 16) {
      const __m512 second = load(from + ld + j, steps > 1 ? n - j : 0);
      const __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(second, load(from + j, n - j));
      at(to + j) = (vec)_mm512_permutexvar_epi16(woven, halves);
    }
  }
};
#else
using Bf16 = Fp32;
#endif

namespace tile {
constexpr int HEIGHT = 6, VECTORS = LANES == 8 ? 2 : 4, WIDTH = VECTORS * LANES;
// In words. The panels of b stay in the second-level cache while all rows of a pass them.
constexpr i64 DEPTH = 512, PANELS = DEPTH * 256, STRIP = 48, PITCH = DEPTH + 16;

// c[m, n] (+)= a[m, depth] panel[depth, V * LANES], held in registers throughout. The words of a row
// of a are STEP apart.
template <class Format, int STEP, int M, int V>
void multiply(i64 m, i64 n, i64 depth, const float* a, i64 lda, const float* panel, float* c,
              i64 ldc, bool add) {
  const bool whole = m == M && n == V * LANES;
  float edge[M * V * LANES];
  float* out = whole ? c : edge;
  const i64 ld = whole ? ldc : V * LANES;
  if (!whole && add) {
    std::fill_n(edge, M * V * LANES, 0.f);
    for (i64 i = 0; i < m; i++) std::copy_n(c + i * ldc, n, edge + i * ld);
  }
  const float* rows[M];
  vec sums[M][V];
#pragma GCC unroll 8
  for (int i = 0; i < M; i++) {
    rows[i] = a + std::min<i64>(i, m - 1) * (STEP == 1 ? lda : 1);
#pragma GCC unroll 8
    for (int j = 0; j < V; j++) {
      sums[i][j] = add ? at(out + i * ld + j * LANES) : vec{};
      __builtin_prefetch(c + (i + M) * ldc + j * LANES, 1, 2);
    }
  }
#pragma GCC unroll 2
  for (i64 k = 0; k < depth; k++) {
#pragma GCC unroll 8
    for (int i = 0; i < M; i++) {
#pragma GCC unroll 8
      for (int j = 0; j < V; j++)
        sums[i][j] = Format::fma(sums[i][j], rows[i][k * STEP], at(panel + k * WIDTH + j * LANES));
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < M; i++) {
#pragma GCC unroll 8
    for (int j = 0; j < V; j++) at(out + i * ld + j * LANES) = sums[i][j];
  }
  if (!whole)
    for (i64 i = 0; i < m; i++) std::copy_n(edge + i * ld, n, c + i * ldc);
}

// c[m, n] (+)= a[m, words] panels[words, n]
template <class Format, int STEP>
void sweep(i64 m, i64 n, i64 words, Strided a, const float* panels, float* c, i64 ldc, bool add) {
  for (i64 i = 0; i < m; i += HEIGHT)
    for (i64 j = 0; j < n; j += WIDTH) {
      const i64 height = std::min<i64>(HEIGHT, m - i), width = std::min<i64>(WIDTH, n - j);
      const auto kernel = width <= WIDTH / 2 ? multiply<Format, STEP, HEIGHT, VECTORS / 2>
                          : height <= 2      ? multiply<Format, STEP, 2, VECTORS>
                          : height <= 4      ? multiply<Format, STEP, 4, VECTORS>
                                             : multiply<Format, STEP, HEIGHT, VECTORS>;
      kernel(height, width, words, a(i, 0), a.row, panels + j * words, c + i * ldc + j, ldc, add);
    }
}

// Copies b[depth, n] to panels, each of them rows of WIDTH words. The last is padded with zeros.
template <class Format>
void pack(i64 depth, i64 n, Strided b, float* panels, float* scratch) {
  constexpr i64 STEPS = Format::STEPS;
  const i64 words = (depth + STEPS - 1) / STEPS;
  if (n % WIDTH) std::fill_n(panels + n / WIDTH * WIDTH * words, words * WIDTH, 0.f);
  // Eight rows at a time: b is read nearly in order, and a panel is written in whole cache lines.
  const i64 run = b.column == 1 ? 8 * STEPS : depth;
  for (i64 top = 0; top < depth; top += run)
    for (i64 j = 0; j < n; j += WIDTH) {
      const i64 width = std::min<i64>(WIDTH, n - j);
      float* panel = panels + j * words;
      if (b.column == 1) {
        for (i64 k = top; k < std::min(depth, top + run); k += STEPS)
          Format::across(b(k, j), b.row, depth - k, width, panel + k / STEPS * WIDTH);
      } else if (STEPS == 1) {
        transpose(width, depth, b(0, j), b.column, panel, WIDTH);
      } else {
        for (i64 i = 0; i < width; i++) Format::along(b(0, j + i), depth, scratch + i * PITCH);
        transpose(width, words, scratch, PITCH, panel, WIDTH);
      }
    }
}

// a[m, depth] as words: where they are, or in `strip`. It is never transposed.
template <class Format>
Strided lay_out(i64 m, i64 depth, Strided a, float* strip) {
  if (a.column != 1) {
    for (i64 k = 0; k < depth; k += Format::STEPS)
      Format::across(a(0, k), a.column, depth - k, m, strip + k / Format::STEPS * STRIP);
    return {strip, 1, STRIP};
  }
  // Rows that are whole pages apart would all compete for one set of the first-level cache.
  if (Format::STEPS == 1 && a.row % 1024) return a;
  for (i64 i = 0; i < m; i++) Format::along(a(i, 0), depth, strip + i * PITCH);
  return {strip, PITCH, 1};
}

inline float* workspace() {
  static thread_local Floats storage(PANELS + (STRIP + WIDTH) * PITCH);
  return storage.data();
}
}  // namespace tile

// c[m, n] (+)= a[m, k] b[k, n]
template <class Format = Fp32>
void gemm(i64 m, i64 n, i64 k, Strided a, Strided b, float* c, i64 ldc, bool add = false) {
  using namespace tile;
  constexpr i64 STEPS = Format::STEPS;
  if (m == 0) return;
  if (k == 0 && !add)
    for (i64 i = 0; i < m; i++) std::fill_n(c + i * ldc, n, 0.f);
  float *const panels = workspace(), *strip = panels + PANELS, *scratch = strip + STRIP * PITCH;
  // A few rows use each panel at once, while it is still in the first-level cache.
  const bool few = m <= 2 * HEIGHT && a.column == 1 && STEPS == 1;
  const i64 deepest = (a.column == 1 ? DEPTH : 128) * STEPS;
  for (i64 k0 = 0; k0 < k; k0 += deepest) {
    const i64 depth = std::min(deepest, k - k0), words = (depth + STEPS - 1) / STEPS;
    const i64 widest = few ? WIDTH : PANELS / words / WIDTH * WIDTH;
    for (i64 j0 = 0; j0 < n; j0 += widest) {
      const i64 span = std::min(widest, n - j0);
      pack<Format>(depth, span, b.from(k0, j0), panels, scratch);
      for (i64 i0 = 0; i0 < m; i0 += STRIP) {
        const i64 height = std::min(STRIP, m - i0);
        const Strided rows = lay_out<Format>(height, depth, a.from(i0, k0), strip);
        const auto run = a.column == 1 ? sweep<Format, 1> : sweep<Format, STRIP>;
        run(height, span, words, rows, panels, c + i0 * ldc + j0, ldc, add || k0 > 0);
      }
    }
  }
}

// `gemm`, to the bit, where all of b is in panels already and a's rows are contiguous.
inline void gemm_panels(i64 m, i64 n, i64 k, Strided a, Strided b, float* c, i64 ldc, bool add) {
  using namespace tile;
  const i64 widest = std::max<i64>(1, PANELS / k / WIDTH) * WIDTH;
  for (i64 j = 0; j < n; j += widest)
    sweep<Fp32, 1>(m, std::min(widest, n - j), k, a, b.data + j * k, c + j, ldc, add);
}
