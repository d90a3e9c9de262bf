// A head's state fits in a core's first-level cache, so walking through a tile token by token
// takes fewer operations than its matrix form. The backward pass keeps one state for each tile and
// recomputes the others.
#include "simd.h"

namespace kda {
constexpr i64 TILE = 16;

struct Inputs {
  i64 heads, dk, dv;
  const float *q, *k, *v, *g, *beta;
};

// One row of the state, or one value: d_v floats, padded to N vectors.
template <int N>
struct alignas(LANES * 4) Row {
  vec part[N];
  static Row load(const float* from, i64 n) {
    Row row = {};
    if (n == N * LANES) std::memcpy(&row, from, sizeof row);
    else std::memcpy(&row, from, n * sizeof(float));
    return row;
  }
  void store(float* to, i64 n) const {
    if (n == N * LANES) std::memcpy(to, this, sizeof *this);
    else std::memcpy(to, this, n * sizeof(float));
  }
};

#define EACH(j) _Pragma("GCC unroll 32") for (int j = 0; j < N; j++)

// A token's normalised query and key, and its decay.
struct Token {
  std::vector<float> q, k, alpha;
  float q_scale, k_scale, beta;
  explicit Token(i64 dk) : q(dk), k(dk), alpha(dk) {}

  void read(const Inputs& in, i64 index) {
    const i64 dk = in.dk;
    const float *raw_q = in.q + index * dk, *raw_k = in.k + index * dk, *g = in.g + index * dk;
    const float qs = q_scale = 1.f / std::sqrt((dot(raw_q, raw_q, dk) + 1e-6f) * dk);
    const float ks = k_scale = 1.f / std::sqrt(dot(raw_k, raw_k, dk) + 1e-6f);
    beta = in.beta[index];
    float *to_q = q.data(), *to_k = k.data(), *to_alpha = alpha.data();
#pragma omp simd
    for (i64 i = 0; i < dk; i++) {
      to_q[i] = raw_q[i] * qs;
      to_k[i] = raw_k[i] * ks;
      to_alpha[i] = fast_exp(g[i]);
    }
  }
};

// Steps the state `before` to `after`, which may be the same. Returns the output, and leaves in
// `error` how far the decayed state's prediction was from the value.
template <int N>
inline Row<N> step(const Token& token, i64 dk, const Row<N>* before, Row<N>* after, Row<N>& error) {
  const float *q = token.q.data(), *k = token.k.data(), *alpha = token.alpha.data();
  Row<N> missed = error, written, out = {};
  for (i64 i = 0; i < dk; i++) {
    const float weight = alpha[i] * k[i];
    EACH(j) missed.part[j] -= weight * before[i].part[j];
  }
  EACH(j) written.part[j] = token.beta * missed.part[j];
  for (i64 i = 0; i < dk; i++) {
    const float a = alpha[i], ki = k[i], qi = q[i];
    EACH(j) {
      const vec s = a * before[i].part[j] + ki * written.part[j];
      after[i].part[j] = s;
      out.part[j] += qi * s;
    }
  }
  error = missed;
  return out;
}

template <int N>
void forward(const Inputs& in, i64 sequences, const i64* cu, float* carry, const i64* rows,
             bool update, float* o) {
  const i64 dk = in.dk, dv = in.dv;
#pragma omp parallel if (cu[sequences] * in.heads * dk * dv > 4 * PARALLEL)
  {
    FlushSubnormals flush;
    Token token(dk);
    std::vector<Row<N>> state(dk);
#pragma omp for schedule(guided)
    for (i64 task = 0; task < sequences * in.heads; task++) {
      const i64 s = task / in.heads, h = task % in.heads;
      float* kept = carry ? carry + (rows[s] * in.heads + h) * dk * dv : nullptr;
      for (i64 i = 0; i < dk; i++) state[i] = kept ? Row<N>::load(kept + i * dv, dv) : Row<N>{};
      for (i64 t = cu[s]; t < cu[s + 1]; t++) {
        const i64 index = t * in.heads + h;
        token.read(in, index);
        Row<N> error = Row<N>::load(in.v + index * dv, dv);
        step<N>(token, dk, state.data(), state.data(), error).store(o + index * dv, dv);
      }
      if (update)
        for (i64 i = 0; i < dk; i++) state[i].store(kept + i * dv, dv);
    }
  }
}

// Turns the gradient of y = x * scale, whose squared length is `norm`, into that of x.
inline void unnormalize(float* d, const float* y, float scale, float norm, i64 n) {
  const float along = dot(d, y, n) / norm;
#pragma omp simd
  for (i64 i = 0; i < n; i++) d[i] = scale * (d[i] - along * y[i]);
}

struct Gradients {
  float *q, *k, *v, *g, *beta;
};

// Undoes `step` for the token at `index`: `ds` goes from the gradient of `after` to `before`'s.
template <int N>
inline void unstep(const Inputs& in, const Token& token, i64 index, const Row<N>* before,
                   const Row<N>* after, const Row<N> error, const Row<N> dout, Row<N>* ds,
                   const Gradients& d) {
  const i64 dk = in.dk;
  const float *q = token.q.data(), *k = token.k.data(), *alpha = token.alpha.data();
  float *dq = d.q + index * dk, *dkey = d.k + index * dk, *dg = d.g + index * dk;
  Row<N> dwritten = {}, written, derror;
  for (i64 i = 0; i < dk; i++) {
    const float ki = k[i], qi = q[i];
    vec sum = {};
    EACH(j) {
      ds[i].part[j] += qi * dout.part[j];
      dwritten.part[j] += ki * ds[i].part[j];
      sum += after[i].part[j] * dout.part[j];
    }
    dq[i] = total(sum);
  }
  vec dbeta = {};
  EACH(j) {
    dbeta += dwritten.part[j] * error.part[j];
    written.part[j] = token.beta * error.part[j];
    derror.part[j] = token.beta * dwritten.part[j];
  }
  d.beta[index] = total(dbeta);
  derror.store(d.v + index * in.dv, in.dv);
  for (i64 i = 0; i < dk; i++) {
    const float a = alpha[i], ki = k[i];
    vec key = {}, gate = {};
    EACH(j) {
      const vec decayed = a * before[i].part[j], back = ds[i].part[j] - ki * derror.part[j];
      key += ds[i].part[j] * written.part[j] - decayed * derror.part[j];
      gate += back * decayed;
      ds[i].part[j] = a * back;
    }
    dkey[i] = total(key);
    dg[i] = total(gate);
  }
  unnormalize(dq, q, token.q_scale, 1.f / dk, dk);
  unnormalize(dkey, k, token.k_scale, 1.f, dk);
}

template <int N>
void backward(const Inputs& in, i64 sequences, const i64* cu, const float* dout,
              const Gradients& d) {
  const i64 dk = in.dk, dv = in.dv;
#pragma omp parallel
  {
    FlushSubnormals flush;
    std::vector<Token> tokens(TILE, Token(dk));
    std::vector<Row<N>> starts, states((TILE + 1) * dk), errors(TILE), ds(dk);
#pragma omp for schedule(dynamic)
    for (i64 task = 0; task < sequences * in.heads; task++) {
      const i64 s = task / in.heads, h = task % in.heads;
      const i64 tiles = (cu[s + 1] - cu[s] + TILE - 1) / TILE;
      auto advance = [&](i64 tile, i64 t, const Row<N>* before, Row<N>* after) {
        const i64 index = (cu[s] + tile * TILE + t) * in.heads + h;
        tokens[t].read(in, index);
        errors[t] = Row<N>::load(in.v + index * dv, dv);
        step<N>(tokens[t], dk, before, after, errors[t]);
      };
      starts.assign(tiles * dk, Row<N>{});
      for (i64 tile = 0; tile + 1 < tiles; tile++)
        for (i64 t = 0; t < TILE; t++)
          advance(tile, t, &starts[(tile + (t > 0)) * dk], &starts[(tile + 1) * dk]);
      std::fill(ds.begin(), ds.end(), Row<N>{});
      for (i64 tile = tiles - 1; tile >= 0; tile--) {
        const i64 first = cu[s] + tile * TILE, count = std::min(TILE, cu[s + 1] - first);
        std::copy_n(&starts[tile * dk], dk, states.begin());
        for (i64 t = 0; t < count; t++) advance(tile, t, &states[t * dk], &states[(t + 1) * dk]);
        for (i64 t = count - 1; t >= 0; t--) {
          const i64 index = (first + t) * in.heads + h;
          unstep<N>(in, tokens[t], index, &states[t * dk], &states[(t + 1) * dk], errors[t],
                    Row<N>::load(dout + index * dv, dv), ds.data(), d);
        }
      }
    }
  }
}
#undef EACH

template <class F>
void by_width(i64 dv, F run) {
  if (dv <= 32) run(std::integral_constant<int, 32 / LANES>{});
  else if (dv <= 64) run(std::integral_constant<int, 64 / LANES>{});
  else run(std::integral_constant<int, 128 / LANES>{});
}
}  // namespace kda

extern "C" void kda_forward(i64 sequences, i64 heads, i64 dk, i64 dv, const i64* cu, const float* q,
                            const float* k, const float* v, const float* g, const float* beta,
                            float* carry, const i64* rows, i64 update, float* o) {
  kda::by_width(dv, [&](auto n) {
    kda::forward<n()>({heads, dk, dv, q, k, v, g, beta}, sequences, cu, carry, rows, update, o);
  });
}

extern "C" void kda_backward(i64 sequences, i64 heads, i64 dk, i64 dv, const i64* cu,
                             const float* q, const float* k, const float* v, const float* g,
                             const float* beta, const float* dout, float* dq, float* dkey,
                             float* dvalue, float* dg, float* dbeta) {
  kda::by_width(dv, [&](auto n) {
    kda::backward<n()>({heads, dk, dv, q, k, v, g, beta}, sequences, cu, dout,
                       {dq, dkey, dvalue, dg, dbeta});
  });
}
