// A block stays in one core's cache through all its steps. G and its polynomial P are symmetric, so
// only their upper halves are multiplied out.
#include "gemm.h"

namespace newton_schulz {
// c = a b, which is known to be symmetric: [m, m].
inline void symmetric(i64 m, i64 k, Strided a, Strided b, float* c) {
  constexpr i64 BAND = tile::WIDTH;
  for (i64 j = 0; j < m; j += BAND) {
    const i64 width = std::min(BAND, m - j);
    gemm(j + width, width, k, a, {b(0, j), b.row, b.column}, c + j, m);
    for (i64 i = 0; i < j; i += BAND) transpose(BAND, width, c + i * m + j, m, c + j * m + i, m);
  }
}

struct Workspace {
  i64 m, n;
  Floats x, next, gram, polynomial, product, scratch;
  Workspace(i64 m, i64 n)
      : m(m), n(n), x(m * n), next(m * n), gram(m * m), polynomial(m * m), product(m * m),
        scratch(m * m) {}

  Strided square(const Floats& matrix) const { return {matrix.data(), m, 1}; }

  // P = a I + b G + c G G
  void evaluate(float a, float b, float c) {
    symmetric(m, m, square(gram), square(gram), polynomial.data());
    float *p = polynomial.data(), *g = gram.data();
#pragma omp simd
    for (i64 i = 0; i < m * m; i++) p[i] = b * g[i] + c * p[i];
    for (i64 i = 0; i < m; i++) p[i * m + i] += a;
  }

  // X ← P X takes G to P G P, so a wide X need only be touched at the end of a run of steps. Each
  // step multiplies G's rounding errors by up to a², so a run is short.
  void steps(i64 count, float a, float b, float c) {
    symmetric(m, n, {x.data(), n, 1}, {x.data(), 1, n}, gram.data());
    for (i64 step = 0; step < count; step++) {
      evaluate(a, b, c);
      if (step == 0) {
        product = polynomial;
      } else {
        gemm(m, m, m, square(polynomial), square(product), scratch.data(), m);
        product.swap(scratch);
      }
      if (step + 1 == count) break;
      symmetric(m, m, square(polynomial), square(gram), scratch.data());
      symmetric(m, m, square(scratch), square(polynomial), gram.data());
    }
    gemm(m, n, m, square(product), {x.data(), n, 1}, next.data(), n);
    x.swap(next);
  }
};
}  // namespace newton_schulz

extern "C" void orthogonalize(i64 blocks, i64 rows, i64 columns, i64 steps, float a, float b,
                              float c, float least_norm, const float* in, float* out) {
  const i64 m = std::min(rows, columns), n = std::max(rows, columns), run = 2 * n > 3 * m ? 3 : 1;
#pragma omp parallel if (blocks > 1)
  {
    FlushSubnormals flush;
    newton_schulz::Workspace w(m, n);
#pragma omp for schedule(dynamic)
    for (i64 block = 0; block < blocks; block++) {
      const float* from = in + block * m * n;
      if (rows > columns) transpose(n, m, from, m, w.x.data(), n);
      else std::copy_n(from, m * n, w.x.data());
      float* x = w.x.data();
      double squares = 0;
      for (i64 i = 0; i < m; i++) squares += dot(x + i * n, x + i * n, n);
      if (squares == 0) {
        std::fill_n(out + block * m * n, m * n, 0.f);
        continue;
      }
      const float scale = 1 / std::max<double>(std::sqrt(squares), least_norm);
#pragma omp simd
      for (i64 i = 0; i < m * n; i++) x[i] *= scale;
      for (i64 done = 0; done < steps; done += run) w.steps(std::min(run, steps - done), a, b, c);
      if (rows > columns) transpose(m, n, w.x.data(), n, out + block * m * n, m);
      else std::copy_n(w.x.data(), m * n, out + block * m * n);
    }
  }
}
