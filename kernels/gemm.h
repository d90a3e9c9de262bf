// A single-threaded matrix product. Each output sums over k in order, so a row's result does not
// depend on the rows beside it: a token gets the same bits in any batch.
#pragma once
#include "simd.h"

struct Strided {
  const float* data;
  i64 row, column;
  const float* operator()(i64 i, i64 j) const { return data + i * row + j * column; }
};

namespace tile {
constexpr int HEIGHT = 6, VECTORS = LANES == 8 ? 2 : 4, WIDTH = VECTORS * LANES;
constexpr i64 DEPTH = 128, SPAN = 512;

// c[m, n] (+)= a[m, depth] panel[depth, V * LANES], held in registers throughout.
template <int V>
inline void multiply(i64 m, i64 n, i64 depth, Strided a, const float* panel, float* c, i64 ldc,
                     bool add) {
  const bool whole = m == HEIGHT && n == V * LANES;
  float edge[HEIGHT * V * LANES];
  float* out = whole ? c : edge;
  const i64 ld = whole ? ldc : V * LANES;
  if (!whole && add) {
    std::fill_n(edge, HEIGHT * V * LANES, 0.f);
    for (i64 i = 0; i < m; i++) std::copy_n(c + i * ldc, n, edge + i * ld);
  }
  const float* rows[HEIGHT];
  vec sums[HEIGHT][V];
#pragma GCC unroll 8
  for (int i = 0; i < HEIGHT; i++) {
    rows[i] = a(std::min<i64>(i, m - 1), 0);
#pragma GCC unroll 8
    for (int j = 0; j < V; j++) sums[i][j] = add ? at(out + i * ld + j * LANES) : vec{};
  }
  for (i64 k = 0; k < depth; k++) {
#pragma GCC unroll 8
    for (int i = 0; i < HEIGHT; i++) {
      const float scalar = rows[i][k * a.column];
#pragma GCC unroll 8
      for (int j = 0; j < V; j++) sums[i][j] += scalar * at(panel + k * WIDTH + j * LANES);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < HEIGHT; i++) {
#pragma GCC unroll 8
    for (int j = 0; j < V; j++) at(out + i * ld + j * LANES) = sums[i][j];
  }
  if (!whole)
    for (i64 i = 0; i < m; i++) std::copy_n(edge + i * ld, n, c + i * ldc);
}

// Copies b[depth, n] to rows of WIDTH floats, padded with zeros.
inline void pack(i64 depth, i64 n, Strided b, float* panel) {
  if (n < WIDTH) std::fill_n(panel, depth * WIDTH, 0.f);
  if (b.row == 1) return transpose(n, depth, b.data, b.column, panel, WIDTH);
  const i64 whole = b.column == 1 ? n / LANES * LANES : 0;
  for (i64 k = 0; k < depth; k++) {
    for (i64 j = 0; j < whole; j += LANES) at(panel + k * WIDTH + j) = at(b(k, j));
    for (i64 j = whole; j < n; j++) panel[k * WIDTH + j] = *b(k, j);
  }
}
}  // namespace tile

// c[m, n] (+)= a[m, k] b[k, n]
inline void gemm(i64 m, i64 n, i64 k, Strided a, Strided b, float* c, i64 ldc, bool add = false) {
  using namespace tile;
  alignas(64) static thread_local float storage[DEPTH * SPAN];
  float* const panels = storage;
  if (m == 0) return;
  if (k == 0 && !add)
    for (i64 i = 0; i < m; i++) std::fill_n(c + i * ldc, n, 0.f);
  for (i64 first = 0; first < n; first += SPAN) {
    const i64 span = std::min(SPAN, n - first);
    for (i64 k0 = 0; k0 < k; k0 += DEPTH) {
      const i64 depth = std::min(DEPTH, k - k0);
      for (i64 j = 0; j < span; j += WIDTH)
        pack(depth, std::min<i64>(WIDTH, span - j), {b(k0, first + j), b.row, b.column},
             panels + j * depth);
      for (i64 i = 0; i < m; i += HEIGHT)
        for (i64 j = 0; j < span; j += WIDTH) {
          const i64 width = std::min<i64>(WIDTH, span - j);
          auto kernel = width > WIDTH / 2 ? multiply<VECTORS> : multiply<VECTORS / 2>;
          kernel(std::min<i64>(HEIGHT, m - i), width, depth, {a(i, k0), a.row, a.column},
                 panels + j * depth, c + i * ldc + first + j, ldc, add || k0 > 0);
        }
    }
  }
}
