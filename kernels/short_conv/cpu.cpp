#include "simd.h"

// out = the convolution at token t of a sequence x, whose earlier inputs are `window`, or zeros.
inline void convolve(i64 t, i64 taps, i64 n, const float* x, const float* window, const float* w,
                     float* out) {
  std::fill_n(out, n, 0.f);
  for (i64 tap = 0; tap < taps; tap++) {
    const i64 source = t + tap - (taps - 1);
    if (source < 0 && !window) continue;
    const float* in = source < 0 ? window + (t + tap) * n : x + source * n;
#pragma omp simd
    for (i64 c = 0; c < n; c++) out[c] += in[c] * w[tap * n + c];
  }
}

// weight: [n, taps] -> [taps, n]
inline Floats by_tap(const float* weight, i64 taps, i64 n) {
  Floats w(taps * n);
  transpose(n, taps, weight, taps, w.data(), n);
  return w;
}

extern "C" void conv_forward(i64 sequences, i64 n, i64 taps, const i64* cu, const float* x,
                             const float* weight, float* carry, const i64* rows, i64 update,
                             float* y) {
  const Floats transposed = by_tap(weight, taps, n);
  const float* w = transposed.data();
#pragma omp parallel for schedule(guided) if (cu[sequences] * n > PARALLEL)
  for (i64 s = 0; s < sequences; s++) {
    const i64 length = cu[s + 1] - cu[s];
    const float* in = x + cu[s] * n;
    float* window = carry ? carry + rows[s] * (taps - 1) * n : nullptr;
    for (i64 t = 0; t < length; t++) {
      float* out = y + (cu[s] + t) * n;
      convolve(t, taps, n, in, window, w, out);
#pragma omp simd
      for (i64 c = 0; c < n; c++) out[c] *= sigmoid(out[c]);
    }
    for (i64 i = 0; update && i < taps - 1; i++) {
      const i64 source = length + i - (taps - 1);
      const float* from = source < 0 ? window + (length + i) * n : in + source * n;
      std::memmove(window + i * n, from, n * sizeof(float));
    }
  }
}

// dw: [sequences, taps, n], zeroed.
extern "C" void conv_backward(i64 sequences, i64 n, i64 taps, const i64* cu, const float* x,
                              const float* weight, const float* dy, float* dx, float* dw) {
  const Floats transposed = by_tap(weight, taps, n);
  const float* w = transposed.data();
#pragma omp parallel for schedule(dynamic)
  for (i64 s = 0; s < sequences; s++) {
    std::vector<float> buffer(n);
    float* d = buffer.data();
    for (i64 t = cu[s]; t < cu[s + 1]; t++) {
      convolve(t - cu[s], taps, n, x + cu[s] * n, nullptr, w, d);
#pragma omp simd
      for (i64 c = 0; c < n; c++) {
        const float gate = sigmoid(d[c]);
        d[c] = dy[t * n + c] * gate * (1.f + d[c] * (1.f - gate));
        dx[t * n + c] = 0.f;
      }
      for (i64 tap = std::max<i64>(0, taps - 1 - (t - cu[s])); tap < taps; tap++) {
        const i64 source = (t + tap - (taps - 1)) * n;
#pragma omp simd
        for (i64 c = 0; c < n; c++) {
          dx[source + c] += d[c] * w[tap * n + c];
          dw[(s * taps + tap) * n + c] += d[c] * x[source + c];
        }
      }
    }
  }
}
