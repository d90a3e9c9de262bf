#include "simd.h"

namespace sampling {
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

constexpr int RUN = 64;

inline i64 argmax(const float* x, i64 size) {
  vec tops = vec{} - INFINITY;
  i64 i = 0;
  for (; i + LANES <= size; i += LANES) tops = at(x + i) > tops ? at(x + i) : tops;
  float top = -INFINITY;
  for (int lane = 0; lane < LANES; lane++) top = std::max(top, tops[lane]);
  for (; i < size; i++) top = std::max(top, x[i]);
  for (i = 0; i + RUN < size; i += RUN) {
    int found = 0;
    for (int j = 0; j < RUN; j++) found |= x[i + j] == top;
    if (found) break;
  }
  return std::find(x + i, x + size - 1, top) - x;
}
}  // namespace sampling

// The floors may be null.
extern "C" void sample_tokens(i64 rows, i64 size, const float* logits, const float* temperatures,
                              const float* floors, const i64* seeds, const i64* positions,
                              i64* tokens, float* log_probs, float* entropies) {
  using namespace sampling;
#pragma omp parallel for if (rows * size > 8 * PARALLEL)
  for (i64 r = 0; r < rows; r++) {
    FlushSubnormals flush;
    const float* x = logits + r * size;
    const float temperature = temperatures[r], scale = temperature ? 1 / temperature : 1;
    const uint32_t first = mix(seeds[r] ^ mix(positions[r])), second = mix((seeds[r] >> 32) + first);
    auto score = [&](i64 i, float p) { return p / -std::log1p(-uniform(i, first, second)); };
    i64 token = argmax(x, size);
    const float top = x[token];
    float best = score(token, 1);
    vec sums = {}, means = {};
    for (i64 start = 0; start < size; start += RUN) {
      const int count = std::min<i64>(RUN, size - start);
      float exponents[RUN], p[RUN];
      std::fill_n(exponents, RUN, -87.f);
      for (int j = 0; j < count; j++) {
        const float scaled = (x[start + j] - top) * scale;
        exponents[j] = scaled < -87.f ? -87.f : scaled;
      }
      for (int j = 0; j < RUN; j++) p[j] = fast_exp(exponents[j]);
      for (int j = 0; j < RUN; j += LANES) sums += at(p + j), means += at(p + j) * at(exponents + j);
      if (!temperature) continue;
      // E = -log(1 - u) is at least u, so few tokens need their logarithm.
      auto may_win = [&](int j) { return p[j] > best * uniform(start + j, first, second); };
      int any = 0;
      for (int j = 0; j < RUN; j++) any |= may_win(j);
      for (int j = 0; any && j < count; j++)
        if (may_win(j) && (!floors || x[start + j] >= floors[r]) && score(start + j, p[j]) > best)
          best = score(token = start + j, p[j]);
    }
    tokens[r] = token;
    log_probs[r] = (x[token] - top) * scale - std::log(total(sums));
    entropies[r] = std::log(total(sums)) - total(means) / total(sums);
  }
}
