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

typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

inline void transpose4(const float* from, i64 ld, float* to) {
  auto row = [&](int i) { return *reinterpret_cast<const quad*>(from + i * ld); };
  const quad a = row(0), b = row(1), c = row(2), d = row(3);
  const quad ab0 = {a[0], b[0], a[1], b[1]}, ab1 = {a[2], b[2], a[3], b[3]};
  const quad cd0 = {c[0], d[0], c[1], d[1]}, cd1 = {c[2], d[2], c[3], d[3]};
  *reinterpret_cast<quad*>(to) = quad{ab0[0], ab0[1], cd0[0], cd0[1]};
  *reinterpret_cast<quad*>(to + WIDTH) = quad{ab0[2], ab0[3], cd0[2], cd0[3]};
  *reinterpret_cast<quad*>(to + 2 * WIDTH) = quad{ab1[0], ab1[1], cd1[0], cd1[1]};
  *reinterpret_cast<quad*>(to + 3 * WIDTH) = quad{ab1[2], ab1[3], cd1[2], cd1[3]};
}

// Copies b[depth, n] to rows of WIDTH floats, padded with zeros.
inline void pack(i64 depth, i64 n, Strided b, float* panel) {
  if (n < WIDTH) std::fill_n(panel, depth * WIDTH, 0.f);
  i64 j = 0;
  if (b.column == 1) {
    for (; j + LANES <= n; j += LANES)
      for (i64 k = 0; k < depth; k++) at(panel + k * WIDTH + j) = at(b(k, j));
  } else if (b.row == 1 && depth % 4 == 0) {
    for (; j + 4 <= n; j += 4)
      for (i64 k = 0; k < depth; k += 4) transpose4(b(k, j), b.column, panel + k * WIDTH + j);
  }
  for (; j < n; j++)
    for (i64 k = 0; k < depth; k++) panel[k * WIDTH + j] = *b(k, j);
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
