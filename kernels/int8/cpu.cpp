// Sums within a block are exact, and blocks are added in order: a row gets the same bits in any batch.
#include "simd.h"
#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace int8 {
// A panel has 16 outputs. A step is a cache line with four inputs of each, and a block has 8 steps.
constexpr int PANEL = 16, BLOCK = 32, STEPS = BLOCK / 4, LINE = 4 * PANEL;
// Bytes by which the fetching of weights runs ahead.
constexpr int AHEAD = 4096;

#if defined(__AVX512VNNI__) && defined(__AVX512BW__)
// VNNI multiplies unsigned bytes by signed ones, so the weights are raised by ZERO.
constexpr int WIDE = 16, HEIGHT = 8, ZERO = 128;
#else
constexpr int WIDE = 8, HEIGHT = 4, ZERO = 0;
#endif
typedef uint8_t bytes __attribute__((vector_size(WIDE * 4), aligned(1), may_alias));
typedef uint16_t halves __attribute__((vector_size(WIDE * 2), aligned(2), may_alias));
typedef int32_t ints __attribute__((vector_size(WIDE * 4)));
typedef float floats __attribute__((vector_size(WIDE * 4), aligned(4), may_alias));

// E2M1's values, doubled; once for each 16 bytes of a vector, within which a shuffle stays.
#define E2M1 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
constexpr int8_t VALUES[] = {E2M1, E2M1, E2M1, E2M1};
#undef E2M1
INLINE bytes load(const void* from) { return *static_cast<const bytes*>(from); }

// dot4 adds to each lane the product of its four weights with the four bytes of x.
#if defined(__AVX512VNNI__) && defined(__AVX512BW__)
INLINE bytes decode(bytes codes) { return (bytes)_mm512_shuffle_epi8((__m512i)(load(VALUES) ^ ZERO), (__m512i)codes); }
INLINE ints dot4(ints sums, bytes w, int32_t x) {
  return (ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, _mm512_set1_epi32(x));
}
#elif defined(__AVX2__)
INLINE bytes decode(bytes codes) { return (bytes)_mm256_shuffle_epi8((__m256i)load(VALUES), (__m256i)codes); }
INLINE ints dot4(ints sums, bytes w, int32_t x) {
  const __m256i signs = _mm256_sign_epi8(_mm256_set1_epi32(x), (__m256i)w);
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)w), signs);
  return sums + (ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}
#else
INLINE bytes decode(bytes codes) {
  for (int i = 0; i < 4 * WIDE; i++) codes[i] = VALUES[codes[i]];
  return codes;
}
INLINE ints dot4(ints sums, bytes w, int32_t x) {
  for (int i = 0; i < 4 * WIDE; i++) sums[i / 4] += int8_t(w[i]) * int8_t(x >> i % 4 * 8);
  return sums;
}
#endif

// Of a row of inputs. Its size is BLOCK_WORDS in __init__.py.
struct Block {
  int32_t steps[STEPS];
  int32_t start;  // Takes ZERO back out of a sum.
  float scale;
};

// y[:M, :WIDE] = x[:M] times as much of a panel as a vector holds. Fewer rows take a smaller M.
template <int BITS, int M = HEIGHT>
void multiply(i64 rows, i64 blocks, const Block* x, const uint8_t* codes, const uint16_t* scales,
              float* y, i64 ldy) {
  if constexpr (M > 1)
    if (rows < M) return multiply<BITS, M - 1>(rows, blocks, x, codes, scales, y, ldy);
  floats sums[M] = {};
  for (i64 b = 0; b < blocks; b++, codes += BITS * LINE, scales += PANEL) {
    bytes w[STEPS];
#pragma GCC unroll 8
    for (int line = 0; line < BITS; line++) {
      __builtin_prefetch(codes + line * LINE + AHEAD);
      const bytes own = load(codes + line * LINE);
      if constexpr (BITS == 8) w[line] = own ^ ZERO;
      else w[2 * line] = decode(own & 15), w[2 * line + 1] = decode(own >> 4);
    }
    const floats scale = (floats)(__builtin_convertvector(*(const halves*)scales, ints) << 16);
#pragma GCC unroll 8
    for (int i = 0; i < M; i++) {
      const Block& own = x[i * blocks + b];
      ints dots = ints{} + (ZERO ? own.start : 0);
#pragma GCC unroll 8
      for (int step = 0; step < STEPS; step++) dots = dot4(dots, w[step], own.steps[step]);
      sums[i] += __builtin_convertvector(dots, floats) * (scale * own.scale);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < M; i++) *(floats*)(y + i * ldy) = sums[i];
}

}  // namespace int8

extern "C" void int8_round(i64 rows, i64 blocks, const float* x, int8::Block* rounded) {
  using namespace int8;
#pragma omp parallel for if (rows * blocks * BLOCK > PARALLEL)
  for (i64 b = 0; b < rows * blocks; b++) {
    const float* own = x + b * BLOCK;
    int32_t top = 0, sum = 0;
    for (int i = 0; i < BLOCK; i++) top = std::max(top, bits<int32_t>(own[i]) & 0x7fffffff);
    const float scale = bits<float>(top) / 127, inverse = scale > 1e-30f ? 1 / scale : 0;
    int8_t codes[BLOCK];
    for (int i = 0; i < BLOCK; i++) sum += codes[i] = int32_t(std::nearbyint(own[i] * inverse));
    std::memcpy(rounded[b].steps, codes, BLOCK);
    rounded[b].start = -ZERO * sum, rounded[b].scale = scale;
  }
}

// y[rows, n] = x[rows, blocks] w^T, where PANEL divides n.
extern "C" void int8_product(i64 bits, i64 rows, i64 n, i64 blocks, const int8::Block* x,
                             const uint8_t* codes, const uint16_t* scales, float* y) {
  using namespace int8;
  const auto run = bits == 4 ? multiply<4> : multiply<8>;
#pragma omp parallel for if (n * blocks > PARALLEL / 4)
  for (i64 panel = 0; panel < n / PANEL; panel++)
    for (i64 i = 0; i < rows; i += HEIGHT)
      for (i64 j = 0; j < PANEL; j += WIDE)
        run(rows - i, blocks, x + i * blocks, codes + panel * blocks * bits * LINE + 4 * j,
            scales + panel * blocks * PANEL + j, y + i * n + panel * PANEL + j, n);
}
