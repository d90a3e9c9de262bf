#include "simd.h"

inline void normalize(i64 n, float eps, const float* x, const float* w, const float* gate, float* y) {
  const float scale = 1.f / std::sqrt(dot(x, x, n) / n + eps);
#pragma omp simd
  for (i64 c = 0; c < n; c++) y[c] = x[c] * scale * w[c];
  if (!gate) return;
#pragma omp simd
  for (i64 c = 0; c < n; c++) y[c] *= sigmoid(gate[c]);
}

extern "C" void rms_norm_forward(i64 rows, i64 n, float eps, const float* x, const float* w,
                                 const float* gate, float* y) {
  on_threads(rows * n > PARALLEL, [=](i64 thread, i64 threads) {
    for (i64 p = rows * thread / threads * n; p < rows * (thread + 1) / threads * n; p += n)
      normalize(n, eps, x + p, w, gate ? gate + p : nullptr, y + p);
  });
}

extern "C" void rms_norm_backward(i64 rows, i64 n, float eps, const float* x, const float* w,
                                  const float* gate, const float* dy, float* dx, float* dw,
                                  float* dgate) {
#pragma omp parallel for if (rows * n > PARALLEL)
  for (i64 first = 0; first < rows; first += ROWS) {
    float* sums = dw + first / ROWS * n;
    for (i64 p = first * n; p < std::min(rows, first + ROWS) * n; p += n) {
      const float scale = 1.f / std::sqrt(dot(x + p, x + p, n) / n + eps);
      if (gate) {
#pragma omp simd
        for (i64 c = 0; c < n; c++) {
          const float open = sigmoid(gate[p + c]);
          dx[p + c] = dy[p + c] * open;
          dgate[p + c] = dx[p + c] * (1.f - open) * x[p + c] * scale * w[c];
        }
      }
      const float* d = gate ? dx + p : dy + p;
#pragma omp simd
      for (i64 c = 0; c < n; c++) {
        sums[c] += d[c] * x[p + c] * scale;
        dx[p + c] = d[c] * w[c];
      }
      const float along = dot(dx + p, x + p, n) * scale * scale / n;
#pragma omp simd
      for (i64 c = 0; c < n; c++) dx[p + c] = scale * (dx[p + c] - along * x[p + c]);
    }
  }
}
