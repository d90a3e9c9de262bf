#include "simd.h"

extern "C" void sort_pairs(i64 pairs, i64 count, const i64* experts, const i64* loads, i64* slots,
                           i64* offsets) {
  offsets[0] = 0;
  for (i64 e = 0; e < count; e++) offsets[e + 1] = offsets[e] + loads[e];
  std::vector<i64> next(offsets, offsets + count);
  for (i64 pair = 0; pair < pairs; pair++) slots[pair] = next[experts[pair]]++;
}

// With weights this is the backward pass of `gather`, whose input was y.
extern "C" void spread(i64 tokens, i64 chosen, i64 n, const i64* slots, const float* x,
                       const float* weights, const float* y, float* dweights, float* pairs) {
#pragma omp parallel for if (tokens * n > PARALLEL)
  for (i64 t = 0; t < tokens; t++)
    for (i64 pair = t * chosen; pair < (t + 1) * chosen; pair++) {
      const float weight = weights ? weights[pair] : 1.f, *from = x + t * n;
      float* to = pairs + slots[pair] * n;
#pragma omp simd
      for (i64 c = 0; c < n; c++) to[c] = weight * from[c];
      if (weights) dweights[pair] = dot(from, y + slots[pair] * n, n);
    }
}

extern "C" void gather(i64 tokens, i64 chosen, i64 n, const i64* slots, const float* pairs,
                       const float* weights, float* x) {
#pragma omp parallel for if (tokens * n > PARALLEL)
  for (i64 t = 0; t < tokens; t++) {
    float* to = x + t * n;
    std::fill_n(to, n, 0.f);
    for (i64 pair = t * chosen; pair < (t + 1) * chosen; pair++) {
      const float weight = weights ? weights[pair] : 1.f, *from = pairs + slots[pair] * n;
#pragma omp simd
      for (i64 c = 0; c < n; c++) to[c] += weight * from[c];
    }
  }
}
