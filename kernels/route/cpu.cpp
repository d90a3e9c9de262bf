#include "simd.h"

// loads and histogram are zeroed; the histogram may be null.
extern "C" void route(i64 tokens, i64 count, i64 chosen, i64 bins, float low, float width,
                      const float* scores, const float* bias, i64* experts, i64* loads,
                      i64* histogram) {
  std::vector<float> buffer(count);
  std::vector<int32_t> places(count);
  float* biased = buffer.data();
  int32_t* bin = places.data();
  const int32_t n = count;
  for (i64 t = 0; t < tokens; t++) {
    const float* own = scores + t * count;
    // A NaN counts as the lowest number, so that a diverged model still names distinct experts.
#pragma omp simd
    for (int32_t e = 0; e < n; e++) biased[e] = own[e] + bias[e] > -3e38f ? own[e] + bias[e] : -3e38f;
    float top;
    for (i64 j = 0;; j++) {
      top = -INFINITY;
#pragma omp simd reduction(max : top)
      for (int32_t e = 0; e < n; e++) top = biased[e] > top ? biased[e] : top;
      if (j == chosen) break;
      int32_t best = n;
#pragma omp simd reduction(min : best)
      for (int32_t e = 0; e < n; e++) best = std::min(best, biased[e] == top ? e : n);
      experts[t * chosen + j] = best;
      loads[best]++;
      biased[best] = -INFINITY;
    }
    if (!histogram) continue;
    const float last = bins - 1;
#pragma omp simd
    for (int32_t e = 0; e < n; e++) {
      const float place = (top - own[e] - low) / width;
      bin[e] = place > 0.f ? (place < last ? place : last) : 0.f;
    }
    for (int32_t e = 0; e < n; e++) histogram[e * bins + bin[e]]++;
  }
}

// The rest of a router, for inference: `route`, and the weights of the chosen.
extern "C" void route_and_weigh(i64 tokens, i64 count, i64 chosen, i64 renormalize, float scale,
                                const float* scores, const float* bias, i64* experts, i64* loads,
                                float* weights) {
  std::fill_n(loads, count, 0);
  route(tokens, count, chosen, 0, 0, 1, scores, bias, experts, loads, nullptr);
  for (i64 t = 0; t < tokens; t++, scores += count, experts += chosen, weights += chosen) {
    float sum = 1e-20f;
    for (i64 j = 0; j < chosen; j++) sum += weights[j] = scores[experts[j]];
    for (i64 j = 0; j < chosen; j++) weights[j] *= renormalize ? scale / sum : scale;
  }
}
