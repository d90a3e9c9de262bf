// Queries go in blocks, whose logits stay in the cache and are computed again in the backward pass.
#include "gemm.h"

constexpr i64 QUERIES = 48;

// Turns the first `visible` of a row's logits into probabilities and the rest into zeros.
// Returns the largest logit, and their log-sum-exp in `lse`.
inline float softmax(float* row, i64 visible, i64 length, float* lse) {
  float top = -INFINITY, sum = 0;
#pragma omp simd reduction(max : top)
  for (i64 j = 0; j < visible; j++) top = row[j] > top ? row[j] : top;
#pragma omp simd reduction(+ : sum)
  for (i64 j = 0; j < visible; j++) sum += row[j] = fast_exp(row[j] - top);
  const float scale = 1.f / sum;
#pragma omp simd
  for (i64 j = 0; j < visible; j++) row[j] *= scale;
  std::fill(row + visible, row + length, 0.f);
  if (lse) *lse = top + std::log(sum);
  return top;
}

// One head of one sequence: where its queries and keys start, and how many keys a query sees.
struct Span {
  i64 queries, keys, first_query, first_key;
  bool causal;
  Span(i64 task, i64 heads, const i64* cu, const i64* cu_keys, bool causal) : causal(causal) {
    const i64 s = task / heads, h = task % heads;
    queries = cu[s + 1] - cu[s], keys = cu_keys[s + 1] - cu_keys[s];
    first_query = cu[s] * heads + h, first_key = cu_keys[s] * heads + h;
  }
  i64 visible(i64 query) const { return causal ? std::max<i64>(0, keys - queries + query + 1) : keys; }
};

extern "C" void attention_forward(i64 sequences, i64 heads, i64 dk, i64 dv, i64 causal,
                                  const i64* cu, const i64* cu_keys, const float* q, const float* k,
                                  const float* v, float* o, float* lse, float* largest) {
  const i64 ldk = heads * dk, ldv = heads * dv;
#pragma omp parallel for schedule(dynamic)
  for (i64 task = 0; task < sequences * heads; task++) {
    FlushSubnormals flush;
    const Span span(task, heads, cu, cu_keys, causal);
    const i64 base = span.first_key;
    std::vector<float> p(QUERIES * span.keys);
    largest[task] = -INFINITY;
    for (i64 first = 0; first < span.queries; first += QUERIES) {
      const i64 m = std::min(QUERIES, span.queries - first), n = span.visible(first + m - 1);
      const i64 top = span.first_query + first * heads;
      gemm(m, n, dk, {q + top * dk, ldk, 1}, {k + base * dk, 1, ldk}, p.data(), n);
      for (i64 i = 0; i < m; i++) {
        const float own = softmax(p.data() + i * n, span.visible(first + i), n, lse + top + i * heads);
        largest[task] = std::max(largest[task], own);
      }
      gemm(m, dv, n, {p.data(), n, 1}, {v + base * dv, ldv, 1}, o + top * dv, ldv);
    }
  }
}

// dkey and dvalue are zeroed.
extern "C" void attention_backward(i64 sequences, i64 heads, i64 dk, i64 dv, i64 causal,
                                   const i64* cu, const i64* cu_keys, const float* q,
                                   const float* k, const float* v, const float* o, const float* lse,
                                   const float* dout, const float* dlse, float* dq, float* dkey,
                                   float* dvalue) {
  const i64 ldk = heads * dk, ldv = heads * dv;
#pragma omp parallel for schedule(dynamic)
  for (i64 task = 0; task < sequences * heads; task++) {
    FlushSubnormals flush;
    const Span span(task, heads, cu, cu_keys, causal);
    const i64 base = span.first_key;
    std::vector<float> buffer(2 * QUERIES * span.keys);
    float *p = buffer.data(), *ds = p + QUERIES * span.keys;
    for (i64 first = 0; first < span.queries; first += QUERIES) {
      const i64 m = std::min(QUERIES, span.queries - first), n = span.visible(first + m - 1);
      const i64 top = span.first_query + first * heads;
      gemm(m, n, dk, {q + top * dk, ldk, 1}, {k + base * dk, 1, ldk}, p, n);
      gemm(m, n, dv, {dout + top * dv, ldv, 1}, {v + base * dv, 1, ldv}, ds, n);
      for (i64 i = 0; i < m; i++) {
        const i64 index = top + i * heads, visible = span.visible(first + i);
        const float mean = dot(dout + index * dv, o + index * dv, dv) - dlse[index];
        const float normalizer = lse[index];
        float *weights = p + i * n, *d = ds + i * n;
#pragma omp simd
        for (i64 j = 0; j < n; j++) {
          const float weight = fast_exp(weights[j] - normalizer);
          weights[j] = j < visible ? weight : 0.f;
          d[j] = j < visible ? weight * (d[j] - mean) : 0.f;
        }
      }
      gemm(m, dk, n, {ds, n, 1}, {k + base * dk, ldk, 1}, dq + top * dk, ldk);
      gemm(n, dk, m, {ds, 1, n}, {q + top * dk, ldk, 1}, dkey + base * dk, ldk, true);
      gemm(n, dv, m, {p, 1, n}, {dout + top * dv, ldv, 1}, dvalue + base * dv, ldv, true);
    }
  }
}

// All heads read the same latents, so a token's heads are just more rows of one product.
extern "C" void latent_attention(i64 sequences, i64 heads, i64 d, i64 rank,
                                 const i64* cu, const i64* starts, const i64* past, const float* q,
                                 const float* latents, float* o) {
#pragma omp parallel for schedule(guided) if (sequences > 1)
  for (i64 s = 0; s < sequences; s++) {
    FlushSubnormals flush;
    const i64 queries = (cu[s + 1] - cu[s]) * heads;
    const float* keys = latents + starts[s] * d;
    std::vector<float> p(std::min(QUERIES, queries) * (past[s] + cu[s + 1] - cu[s]));
    for (i64 first = 0; first < queries; first += QUERIES) {
      const i64 m = std::min(QUERIES, queries - first), top = cu[s] * heads + first;
      const i64 n = past[s] + (first + m - 1) / heads + 1;
      gemm(m, n, d, {q + top * d, d, 1}, {keys, 1, d}, p.data(), n);
      for (i64 i = 0; i < m; i++) softmax(&p[i * n], past[s] + (first + i) / heads + 1, n, nullptr);
      gemm(m, rank, n, {p.data(), n, 1}, {keys, d, 1}, o + top * rank, rank);
    }
  }
}
