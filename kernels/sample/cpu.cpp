#include "simd.h"

namespace noise {
// MurmurHash3's 32-bit finaliser; mirrors reference.py.
inline uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

inline float uniform(uint32_t token, uint32_t first, uint32_t second) {
  const float u = (float(mix(mix(token + first) ^ second)) + 0.5f) * 0x1p-32f;
  return u < 1 - 0x1p-24f ? u : 1 - 0x1p-24f;
}
}  // namespace noise

extern "C" void sample_tokens(i64 rows, i64 size, const float* logits, const float* temperatures,
                              const float* floors, const i64* seeds, const i64* positions,
                              i64* tokens, float* log_probs, float* entropies) {
#pragma omp parallel for if (rows * size > 8 * PARALLEL)
  for (i64 r = 0; r < rows; r++) {
    FlushSubnormals flush;
    static thread_local std::vector<float> buffer;
    buffer.resize(2 * size);
    float *p = buffer.data(), *bound = p + size;
    const float* x = logits + r * size;
    const float scale = temperatures[r] ? 1 / temperatures[r] : 1;
    float top = -INFINITY, sum = 0, mean = 0;
#pragma omp simd reduction(max : top)
    for (i64 i = 0; i < size; i++) top = x[i] > top ? x[i] : top;
#pragma omp simd reduction(+ : sum, mean)
    for (i64 i = 0; i < size; i++) {
      const float scaled = (x[i] - top) * scale, exponent = scaled < -87.f ? -87.f : scaled;
      sum += p[i] = fast_exp(exponent);
      mean += p[i] * exponent;
    }
    i64 token = std::find(x, x + size - 1, top) - x;
    if (temperatures[r]) {
      const uint32_t first = noise::mix(seeds[r] ^ noise::mix(positions[r]));
      const uint32_t second = noise::mix((seeds[r] >> 32) + first);
      auto score = [&](i64 i) { return p[i] / -std::log1p(-noise::uniform(i, first, second)); };
      // E = -log(1 - u) is at least u, so few tokens need their logarithm.
#pragma omp simd
      for (uint32_t i = 0; i < uint32_t(size); i++) bound[i] = p[i] / noise::uniform(i, first, second);
      float best = score(token);
      for (i64 i = 0; i < size; i++)
        if (bound[i] > best && x[i] >= floors[r] && score(i) > best) best = score(token = i);
    }
    tokens[r] = token;
    log_probs[r] = (x[token] - top) * scale - std::log(sum);
    entropies[r] = std::log(sum) - mean / sum;
  }
}
