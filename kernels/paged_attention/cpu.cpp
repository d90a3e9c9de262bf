// Keys are read where they lie. Each token is a task of its own, so its result does not depend on
// its batch, nor on how its prompt was cut into passes.
#include "simd.h"

namespace paged {
INLINE void prefetch(const float* from, i64 size) {
  for (i64 d = 0; d < size; d += 16) __builtin_prefetch(from + d, 0, 2);
}

// Lane i is q's product with keys[i].
INLINE vec products(const float* q, const float* const* keys, i64 size) {
  vec sums[LANES] = {};
  i64 d = 0;
  for (; d + LANES <= size; d += LANES) {
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) sums[i] += at(q + d) * at(keys[i] + d);
  }
  vec result = totals(reinterpret_cast<const float*>(sums));
  for (; d < size; d++)
    for (int i = 0; i < LANES; i++) result[i] += q[d] * keys[i][d];
  return result;
}

template <int V>
INLINE void mix(i64 n, const float* p, const i64* slots, const float* values, i64 ld, float scale,
                float* o) {
  vec sums[V] = {};
  for (i64 j = 0; j < n; j++) {
#pragma GCC unroll 4
    for (int v = 0; v < V; v++) sums[v] += p[j] * at(values + slots[j] * ld + v * LANES);
  }
  for (int v = 0; v < V; v++) at(o + v * LANES) = sums[v] * scale;
}
}  // namespace paged

extern "C" void paged_attention(i64 tokens, i64 heads, i64 dk, i64 kv_heads, i64 dv, i64 width,
                                float scale, float softcap, const i64* table, const i64* sequences,
                                const i64* firsts, const i64* ends, const float* q,
                                const float* keys, const float* values, const float* sinks,
                                float* o) {
  using namespace paged;
  const i64 group = heads / kv_heads, ldk = kv_heads * dk, ldv = kv_heads * dv;
  const i64 room = width + LANES;
#pragma omp parallel if (tokens * heads * width * dk > 16 * PARALLEL)
  {
    FlushSubnormals flush;
    Floats logits(group * room);
    // One head at a time, so that a prompt's keys stay in the cache for the rows that share it.
#pragma omp for schedule(dynamic, 1 + tokens / 16)
    for (i64 task = 0; task < kv_heads * tokens; task++) {
      const i64 h = task / tokens, t = task % tokens, n = ends[t] - firsts[t];
      const i64 *slots = table + sequences[t] * width + firsts[t], first = t * heads + h * group;
      const float *k = keys + h * dk, *v = values + h * dv;
      for (i64 j = 0; j < n; j += LANES) {
        const float* rows[LANES];
        for (int i = 0; i < LANES; i++) {
          rows[i] = k + slots[std::min(j + i, n - 1)] * ldk;
          if (j + i + LANES < n) prefetch(k + slots[j + i + LANES] * ldk, dk);
          if (j + i < n) prefetch(v + slots[j + i] * ldv, dv);
        }
        for (i64 g = 0; g < group; g++)
          at(&logits[g * room + j]) = products(q + (first + g) * dk, rows, dk) * scale;
      }
      for (i64 g = 0; g < group; g++) {
        float *p = &logits[g * room], *out = o + (first + g) * dv;
        if (softcap)
          for (i64 j = 0; j < n; j++) p[j] = softcap * fast_tanh(p[j] / softcap);
        float top = sinks ? sinks[h * group + g] : -INFINITY, sum = 0;
#pragma omp simd reduction(max : top)
        for (i64 j = 0; j < n; j++) top = p[j] > top ? p[j] : top;
#pragma omp simd reduction(+ : sum)
        for (i64 j = 0; j < n; j++) sum += p[j] = fast_exp(p[j] - top);
        const float share = 1 / (sinks ? sum + fast_exp(sinks[h * group + g] - top) : sum);
        i64 d = 0;
        for (; d + 4 * LANES <= dv; d += 4 * LANES) mix<4>(n, p, slots, v + d, ldv, share, out + d);
        for (; d + LANES <= dv; d += LANES) mix<1>(n, p, slots, v + d, ldv, share, out + d);
        for (; d < dv; d++) {
          float mixed = 0;
          for (i64 j = 0; j < n; j++) mixed += p[j] * v[slots[j] * ldv + d];
          out[d] = mixed * share;
        }
      }
    }
  }
}
