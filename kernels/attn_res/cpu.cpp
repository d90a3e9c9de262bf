#include "simd.h"

// One token's softmax over the sources. The backward pass computes it again and stores nothing.
struct Mix {
  std::vector<float> scale, score, weight;
  explicit Mix(i64 count) : scale(count), score(count), weight(count) {}

  void read(const float* const* sources, i64 p, i64 n, const float* w, float eps) {
    float top = -INFINITY, sum = 0;
    for (size_t i = 0; i < score.size(); i++) {
      const float* x = sources[i] + p;
      scale[i] = 1.f / std::sqrt(dot(x, x, n) / n + eps);
      top = std::max(top, score[i] = dot(x, w, n) * scale[i]);
    }
    for (size_t i = 0; i < score.size(); i++) sum += weight[i] = fast_exp(score[i] - top);
    for (float& value : weight) value /= sum;
  }
};

extern "C" void attn_res_forward(i64 count, i64 rows, i64 n, float eps, const float* const* sources,
                                 const float* w, float* y) {
#pragma omp parallel if (rows * n > PARALLEL)
  {
    Mix mix(count);
#pragma omp for
    for (i64 p = 0; p < rows * n; p += n) {
      mix.read(sources, p, n, w, eps);
      std::fill_n(y + p, n, 0.f);
      for (i64 i = 0; i < count; i++) {
        const float weight = mix.weight[i], *x = sources[i] + p;
#pragma omp simd
        for (i64 c = 0; c < n; c++) y[p + c] += weight * x[c];
      }
    }
  }
}

// sources: [count, rows, n]
extern "C" void attn_res_stacked(i64 count, i64 rows, i64 n, float eps, const float* sources,
                                 const float* w, float* y) {
  std::vector<const float*> each(count);
  for (i64 i = 0; i < count; i++) each[i] = sources + i * rows * n;
  attn_res_forward(count, rows, n, eps, each.data(), w, y);
}

extern "C" void attn_res_backward(i64 count, i64 rows, i64 n, float eps,
                                  const float* const* sources, const float* w, const float* dy,
                                  float* const* dsources, float* dw) {
#pragma omp parallel for if (rows * n > PARALLEL)
  for (i64 first = 0; first < rows; first += ROWS) {
    Mix mix(count);
    std::vector<float> dweight(count);
    float* sums = dw + first / ROWS * n;
    for (i64 p = first * n; p < std::min(rows, first + ROWS) * n; p += n) {
      mix.read(sources, p, n, w, eps);
      float mean = 0;
      for (i64 i = 0; i < count; i++)
        mean += mix.weight[i] * (dweight[i] = dot(dy + p, sources[i] + p, n));
      for (i64 i = 0; i < count; i++) {
        const float weight = mix.weight[i], *x = sources[i] + p;
        const float pull = weight * (dweight[i] - mean) * mix.scale[i];
        const float along = mix.score[i] * mix.scale[i] / n;
        float* dx = dsources[i] + p;
#pragma omp simd
        for (i64 c = 0; c < n; c++) {
          dx[c] = weight * dy[p + c] + pull * (w[c] - along * x[c]);
          sums[c] += pull * x[c];
        }
      }
    }
  }
}
