#include "gemm.h"

// weight: [groups, n, k] -> panels: [groups, room, k], where 64 divides the room.
extern "C" void pack_panels(i64 groups, i64 n, i64 k, i64 room, const float* weight, float* panels) {
  for (i64 g = 0; g < groups; g++)
    tile::pack<Fp32>(k, n, {weight + g * n * k, 1, k}, panels + g * room * k, nullptr);
}

// c[rows, n] (+)= a[rows, k] b[group of the row]. Without offsets there is one group.
// The format is 0 for fp32, 1 for bf16, and 2 for a b from `pack_panels`.
extern "C" void grouped_product(i64 format, i64 groups, const i64* offsets, i64 rows, i64 n, i64 k,
                                const float* a, const float* b, i64 b_group, i64 b_row,
                                i64 b_column, i64 add, float* c) {
  const auto multiply = format == 2 ? gemm_panels : format ? gemm<Bf16> : gemm<Fp32>;
  on_threads((rows + 16) * n * k > 64 * PARALLEL, [=](i64 thread, i64 threads) {
    FlushSubnormals flush;
    // Few rows take less time than reading b does, so then the threads share b's columns out.
    const i64 panels = (n + tile::WIDTH - 1) / tile::WIDTH;
    const bool by_columns = rows < 64 * threads * groups && panels >= threads;
    const i64 first = by_columns ? 0 : rows * thread / threads;
    const i64 last = by_columns ? rows : rows * (thread + 1) / threads;
    const i64 left = by_columns ? panels * thread / threads * tile::WIDTH : 0;
    const i64 right = by_columns ? std::min(n, panels * (thread + 1) / threads * tile::WIDTH) : n;
    for (i64 g = 0; g < groups; g++) {
      const i64 from = offsets ? std::max(first, offsets[g]) : first;
      const i64 to = offsets ? std::min(last, offsets[g + 1]) : last;
      if (from < to)
        multiply(to - from, right - left, k, {a + from * k, k, 1},
                 {b + g * b_group + left * b_column, b_row, b_column}, c + from * n + left, n, add);
    }
  });
}

// c[rows, heads, n] = a[rows, heads, k] b[head], for a b from `pack_panels`.
extern "C" void head_products(i64 rows, i64 heads, i64 n, i64 k, i64 room, const float* a,
                              const float* b, float* c) {
#pragma omp parallel for if (rows * heads * n * k > 64 * PARALLEL)
  for (i64 h = 0; h < heads; h++)
    gemm_panels(rows, n, k, {a + h * k, heads * k, 1}, {b + h * room * k}, c + h * n, heads * n, false);
}

// c[group, m, n] = a[rows of the group, m]^T b[rows of the group, n]
extern "C" void grouped_outer(i64 bf16, i64 groups, const i64* offsets, i64 rows, i64 m, i64 n,
                              const float* a, const float* b, float* c) {
  const auto multiply = bf16 ? gemm<Bf16> : gemm<Fp32>;
  const i64 parts = (omp_get_max_threads() + groups - 1) / groups;
#pragma omp parallel for schedule(dynamic) if (rows * m * n > 64 * PARALLEL)
  for (i64 task = 0; task < groups * parts; task++) {
    FlushSubnormals flush;
    const i64 g = task / parts, part = task % parts;
    const i64 from = offsets ? offsets[g] : 0, to = offsets ? offsets[g + 1] : rows;
    const i64 first = m * part / parts, last = m * (part + 1) / parts;
    multiply(last - first, n, to - from, {a + from * m + first, 1, m}, {b + from * n, n, 1},
             c + (g * m + first) * n, n, false);
  }
}
