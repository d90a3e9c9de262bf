// One tile of a matrix is decoded at a time, and used while it is in the cache. The sums run in
// gemm's order, so the result has the very bits of a product with the unpacked weights.
#include "gemm.h"

namespace mxfp4 {
inline float element(uint32_t code) {
  const uint32_t magnitude = code & 7;
  const uint32_t normal = (magnitude + 252) << 22, subnormal = -magnitude & 0x3f000000;
  return bits<float>((magnitude < 2 ? subnormal : normal) | (code & 8) << 28);
}

inline void decode(i64 blocks, const uint8_t* __restrict codes, const uint8_t* scales,
                   float* __restrict weights) {
#pragma omp simd
  for (i64 i = 0; i < blocks * 16; i++) {
    weights[2 * i] = element(codes[i]);
    weights[2 * i + 1] = element(codes[i] >> 4);
  }
  for (i64 block = 0; block < blocks; block++) {
    const float scale = scales[block] == 255 ? NAN : bits<float>(uint32_t(scales[block]) << 23);
    for (int i = 0; i < 32; i += LANES) at(weights + block * 32 + i) *= scale;
  }
}
}  // namespace mxfp4

extern "C" void packed_product(i64 groups, const i64* offsets, i64 n, i64 k, const float* x,
                               const uint8_t* codes, const uint8_t* scales, float* y) {
  const i64 tiles = (n + tile::WIDTH - 1) / tile::WIDTH;
#pragma omp parallel for schedule(dynamic) if (offsets[groups] * n * k > 64 * PARALLEL)
  for (i64 task = 0; task < groups * tiles; task++) {
    const i64 g = task / tiles, first = task % tiles * tile::WIDTH, from = offsets[g];
    if (from == offsets[g + 1]) continue;
    FlushSubnormals flush;
    static thread_local std::vector<float> weights;
    const i64 width = std::min<i64>(tile::WIDTH, n - first), start = (g * n + first) * k;
    weights.resize(tile::WIDTH * k);
    mxfp4::decode(width * k / 32, codes + start / 2, scales + start / 32, weights.data());
    gemm(offsets[g + 1] - from, width, k, {x + from * k, k, 1}, {weights.data(), 1, k},
         y + from * n + first, n);
  }
}
