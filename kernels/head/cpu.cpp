#include "simd.h"

inline float log_sum_exp(const float* row, i64 n, float scale) {
  float top = -INFINITY, sum = 0;
#pragma omp simd reduction(max : top)
  for (i64 c = 0; c < n; c++) top = row[c] > top ? row[c] : top;
#pragma omp simd reduction(+ : sum)
  for (i64 c = 0; c < n; c++) sum += fast_exp((row[c] - top) * scale);
  return top * scale + std::log(sum);
}

// Writes y and lse; or, given dlogits, reads y's gradient there and writes that.
extern "C" void log_probs(i64 rows, i64 n, float scale, const float* logits, const i64* targets,
                          float* lse, float* y, float* dlogits) {
#pragma omp parallel for if (rows * n > PARALLEL)
  for (i64 r = 0; r < rows; r++) {
    FlushSubnormals flush;
    const float* row = logits + r * n;
    if (!dlogits) {
      lse[r] = log_sum_exp(row, n, scale);
      y[r] = row[targets[r]] * scale - lse[r];
      continue;
    }
    const float d = y[r] * scale, normalizer = lse[r];
    float* to = dlogits + r * n;
#pragma omp simd
    for (i64 c = 0; c < n; c++) to[c] = -d * fast_exp(row[c] * scale - normalizer);
    to[targets[r]] += d;
  }
}

// sums: [rows, 4]: both log-sum-exps, the acceptance rate, and the draft's mass where it is lower.
extern "C" void log_acceptance(i64 rows, i64 n, float floor, const float* draft, const float* target,
                               float* sums, float* y, float* ddraft) {
#pragma omp parallel for if (rows * n > PARALLEL)
  for (i64 r = 0; r < rows; r++) {
    FlushSubnormals flush;
    const float *ours = draft + r * n, *theirs = target + r * n;
    float* own = sums + 4 * r;
    if (!ddraft) own[0] = log_sum_exp(ours, n, 1.f), own[1] = log_sum_exp(theirs, n, 1.f);
    const float q_level = own[0], p_level = own[1];
    if (!ddraft) {
      float rate = 0, lower = 0;
#pragma omp simd reduction(+ : rate, lower)
      for (i64 c = 0; c < n; c++) {
        const float q = ours[c] - q_level, p = theirs[c] - p_level, least = fast_exp(q <= p ? q : p);
        rate += least;
        lower += q <= p ? least : 0.f;
      }
      own[2] = rate, own[3] = lower, y[r] = std::log(rate < floor ? floor : rate);
      continue;
    }
    const float d = own[2] < floor ? 0.f : y[r] / own[2], lower = own[3];
    float* to = ddraft + r * n;
#pragma omp simd
    for (i64 c = 0; c < n; c++) {
      const float q = ours[c] - q_level;
      to[c] = d * fast_exp(q) * ((q <= theirs[c] - p_level ? 1.f : 0.f) - lower);
    }
  }
}
