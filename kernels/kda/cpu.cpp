// A head's state fits in a core's first-level cache, so walking through a tile token by token
// takes fewer operations than its matrix form. The backward pass keeps one state for each tile and
// recomputes the others.
#include "simd.h"

namespace kda {
constexpr i64 TILE = 16;

// With a bound of 0, `z` is the log-decay itself.
struct Inputs {
  i64 heads, dk, dv;
  float bound;
  const float *q, *k, *v, *z, *beta, *log_rate, *bias;
  // A state has this many rows, the last of them zeros.
  i64 height() const { return (dk + LANES - 1) / LANES * LANES; }
};

struct Gradients {
  float *q, *k, *v, *z, *beta, *log_rate, *bias, *start;
};

#define EACH(j) _Pragma("GCC unroll 32") for (int j = 0; j < N; j++)
// Sums down the rows go into several chains, so that no multiplication waits for the one before.
#define EACH_ROW(i, chain)                               \
  for (i64 top = 0; top < height; top += Chains<N>::COUNT) \
  _Pragma("GCC unroll 4") for (i64 chain = 0, i = top; chain < Chains<N>::COUNT; chain++, i++)

// One row of the state, or one value: d_v floats, padded to N vectors.
template <int N>
struct alignas(LANES * 4) Row {
  vec part[N];
  INLINE static Row load(const float* from, i64 n) {
    Row row = {};
    if (n == N * LANES) EACH(j) row.part[j] = at(from + j * LANES);
    else std::memcpy(&row, from, n * sizeof(float));
    return row;
  }
  INLINE void store(float* to, i64 n) const {
    if (n == N * LANES) EACH(j) at(to + j * LANES) = part[j];
    else std::memcpy(to, this, n * sizeof(float));
  }
};

template <int N>
struct Chains {
  static constexpr int COUNT = N <= 2 ? 4 : N <= 4 ? 2 : 1;
  vec part[COUNT][N] = {};
  INLINE Row<N> sum() const {
    Row<N> row = {};
#pragma GCC unroll 4
    for (int chain = 0; chain < COUNT; chain++) EACH(j) row.part[j] += part[chain][j];
    return row;
  }
};

// The n-th of `states`: [.., d_k, d_v], or zeros.
template <int N>
void load_state(const Inputs& in, const float* states, i64 n, Row<N>* state) {
  for (i64 i = 0; i < in.height(); i++)
    state[i] = states && i < in.dk ? Row<N>::load(states + (n * in.dk + i) * in.dv, in.dv) : Row<N>{};
}

template <int N>
void store_state(const Inputs& in, float* states, i64 n, const Row<N>* state) {
  for (i64 i = 0; states && i < in.dk; i++) state[i].store(states + (n * in.dk + i) * in.dv, in.dv);
}

// A token's normalised query and key, and its decay.
struct Token {
  Floats q, k, alpha, open;
  float q_scale, k_scale, beta;
  explicit Token(i64 height) : q(height), k(height), alpha(height), open(height) {}

  void read(const Inputs& in, i64 index, i64 head, float rate) {
    const i64 dk = in.dk;
    const float *raw_q = in.q + index * dk, *raw_k = in.k + index * dk, *z = in.z + index * dk;
    const float qs = q_scale = 1.f / std::sqrt((dot(raw_q, raw_q, dk) + 1e-6f) * dk);
    const float ks = k_scale = 1.f / std::sqrt(dot(raw_k, raw_k, dk) + 1e-6f);
    const float bound = in.bound, *bias = in.bias + head * dk;
    beta = in.beta[index];
    float *to_q = q.data(), *to_k = k.data(), *to_alpha = alpha.data(), *to_open = open.data();
#pragma omp simd
    for (i64 i = 0; i < dk; i++) {
      const float raw = z[i], gate = sigmoid(rate * (raw + bias[i]));
      to_q[i] = raw_q[i] * qs;
      to_k[i] = raw_k[i] * ks;
      to_open[i] = gate;
      to_alpha[i] = fast_exp(bound < 0 ? bound * gate : raw);
    }
  }
};

// Steps the state `before` to `after`, which may be the same. Returns the output, and leaves in
// `error`, which held the value, how far the decayed state's prediction was from it.
template <int N>
INLINE Row<N> step(const Token& token, i64 height, const Row<N>* before, Row<N>* after,
                   Row<N>& error) {
  const float *q = token.q.data(), *k = token.k.data(), *alpha = token.alpha.data();
  Chains<N> predicted, out;
  EACH_ROW(i, chain) {
    const float weight = alpha[i] * k[i];
    EACH(j) predicted.part[chain][j] += weight * before[i].part[j];
  }
  Row<N> written = predicted.sum();
  EACH(j) written.part[j] = token.beta * (error.part[j] -= written.part[j]);
  EACH_ROW(i, chain) {
    const float a = alpha[i], ki = k[i], qi = q[i];
    EACH(j) {
      const vec s = a * before[i].part[j] + ki * written.part[j];
      after[i].part[j] = s;
      out.part[chain][j] += qi * s;
    }
  }
  return out.sum();
}

template <int N>
void forward(const Inputs& in, i64 sequences, const i64* cu, const i64* rows, const float* start,
             float* end, float* o) {
  const i64 height = in.height(), dv = in.dv;
#pragma omp parallel if (cu[sequences] * in.heads * height * dv > 4 * PARALLEL)
  {
    FlushSubnormals flush;
    Token token(height);
    std::vector<Row<N>> state(height);
#pragma omp for schedule(guided)
    for (i64 task = 0; task < sequences * in.heads; task++) {
      const i64 s = task / in.heads, h = task % in.heads, kept = (rows ? rows[s] : s) * in.heads + h;
      const float rate = fast_exp(in.log_rate[h]);
      // A decoded token steps a cached state where it lies, if that needs no padding.
      const bool in_place = start && start == end && height == in.dk && dv == N * LANES;
      Row<N>* own = in_place ? reinterpret_cast<Row<N>*>(end) + kept * height : state.data();
      if (!in_place) load_state(in, start, kept, own);
      for (i64 t = cu[s]; t < cu[s + 1]; t++) {
        const i64 index = t * in.heads + h;
        token.read(in, index, h, rate);
        Row<N> error = Row<N>::load(in.v + index * dv, dv);
        step<N>(token, height, own, own, error).store(o + index * dv, dv);
      }
      if (!in_place) store_state(in, end, kept, own);
    }
  }
}

// Turns the gradient d of y = x * scale, whose squared length is `norm`, into that of x.
inline void unnormalize(const float* d, const float* y, float scale, float norm, i64 n, float* dx) {
  const float along = dot(d, y, n) / norm;
#pragma omp simd
  for (i64 i = 0; i < n; i++) dx[i] = scale * (d[i] - along * y[i]);
}

// Undoes `step` for the token at `index`: `ds` goes from the gradient of `after` to `before`'s.
// Leaves the gradient of the log-decay in d.z. `lanes` has room for 3 * height vectors.
template <int N>
inline void unstep(const Inputs& in, const Token& token, i64 index, const Row<N>* before,
                   const Row<N>* after, const Row<N> error, const Row<N> dout, Row<N>* ds,
                   float* lanes, const Gradients& d) {
  const i64 dk = in.dk, height = in.height();
  const float *q = token.q.data(), *k = token.k.data(), *alpha = token.alpha.data();
  Chains<N> chains;
  EACH_ROW(i, chain) {
    const float ki = k[i], qi = q[i];
    vec sum = {};
    EACH(j) {
      const vec grown = ds[i].part[j] + qi * dout.part[j];
      ds[i].part[j] = grown;
      chains.part[chain][j] += ki * grown;
      sum += after[i].part[j] * dout.part[j];
    }
    at(lanes + i * LANES) = sum;
  }
  Row<N> derror = chains.sum(), written;
  vec dbeta = {};
  EACH(j) {
    dbeta += derror.part[j] * error.part[j];
    written.part[j] = token.beta * error.part[j];
    derror.part[j] *= token.beta;
  }
  d.beta[index] = total(dbeta);
  derror.store(d.v + index * in.dv, in.dv);
  for (i64 i = 0; i < height; i++) {
    const float a = alpha[i], ki = k[i];
    vec key = {}, gate = {};
    EACH(j) {
      const vec decayed = a * before[i].part[j], back = ds[i].part[j] - ki * derror.part[j];
      key += ds[i].part[j] * written.part[j] - decayed * derror.part[j];
      gate += back * decayed;
      ds[i].part[j] = a * back;
    }
    at(lanes + (height + i) * LANES) = key;
    at(lanes + (2 * height + i) * LANES) = gate;
  }
  for (i64 i = 0; i < 3 * height; i += LANES) at(lanes + i) = totals(lanes + i * LANES);
  unnormalize(lanes, q, token.q_scale, 1.f / dk, dk, d.q + index * dk);
  unnormalize(lanes + height, k, token.k_scale, 1.f, dk, d.k + index * dk);
  std::copy_n(lanes + 2 * height, dk, d.z + index * dk);
}

// From the gradient of the log-decay to those of the gate's input and parameters.
inline void ungate(const Inputs& in, const Token& token, i64 index, i64 task, float rate,
                   const Gradients& d) {
  const i64 dk = in.dk;
  const float *open = token.open.data(), *z = in.z + index * dk, slope = in.bound * rate;
  const float* bias = in.bias + task % in.heads * dk;
  float *dz = d.z + index * dk, *drate = d.log_rate + task * dk, *dbias = d.bias + task * dk;
#pragma omp simd
  for (i64 i = 0; i < dk; i++) {
    const float own = dz[i] * slope * open[i] * (1.f - open[i]);
    dz[i] = own;
    dbias[i] += own;
    drate[i] += own * (z[i] + bias[i]);
  }
}

template <int N>
void backward(const Inputs& in, i64 sequences, const i64* cu, const float* start, const float* dout,
              const float* dend, const Gradients& d) {
  const i64 height = in.height(), dv = in.dv;
#pragma omp parallel
  {
    FlushSubnormals flush;
    std::vector<Token> tokens(TILE, Token(height));
    std::vector<Row<N>> starts, states((TILE + 1) * height), errors(TILE), ds(height);
    Floats lanes(3 * height * LANES);
#pragma omp for schedule(dynamic)
    for (i64 task = 0; task < sequences * in.heads; task++) {
      const i64 s = task / in.heads, h = task % in.heads;
      const i64 tiles = (cu[s + 1] - cu[s] + TILE - 1) / TILE;
      const float rate = fast_exp(in.log_rate[h]);
      auto advance = [&](i64 tile, i64 t, const Row<N>* before, Row<N>* after) {
        const i64 index = (cu[s] + tile * TILE + t) * in.heads + h;
        tokens[t].read(in, index, h, rate);
        errors[t] = Row<N>::load(in.v + index * dv, dv);
        step<N>(tokens[t], height, before, after, errors[t]);
      };
      starts.resize((tiles + 1) * height);
      load_state(in, start, task, starts.data());
      for (i64 tile = 0; tile + 1 < tiles; tile++)
        for (i64 t = 0; t < TILE; t++)
          advance(tile, t, &starts[(tile + (t > 0)) * height], &starts[(tile + 1) * height]);
      load_state(in, dend, task, ds.data());
      for (i64 tile = tiles - 1; tile >= 0; tile--) {
        const i64 first = cu[s] + tile * TILE, count = std::min(TILE, cu[s + 1] - first);
        std::copy_n(&starts[tile * height], height, states.begin());
        for (i64 t = 0; t < count; t++)
          advance(tile, t, &states[t * height], &states[(t + 1) * height]);
        for (i64 t = count - 1; t >= 0; t--) {
          const i64 index = (first + t) * in.heads + h;
          unstep<N>(in, tokens[t], index, &states[t * height], &states[(t + 1) * height], errors[t],
                    Row<N>::load(dout + index * dv, dv), ds.data(), lanes.data(), d);
          if (in.bound < 0) ungate(in, tokens[t], index, task, rate, d);
        }
      }
      store_state(in, d.start, task, ds.data());
    }
  }
}
#undef EACH
#undef EACH_ROW

template <class F>
void by_width(i64 dv, F run) {
  if (dv <= 32) run(std::integral_constant<int, 32 / LANES>{});
  else if (dv <= 64) run(std::integral_constant<int, 64 / LANES>{});
  else run(std::integral_constant<int, 128 / LANES>{});
}
}  // namespace kda

// Sequence s starts from start[rows[s]] and leaves its state in end[rows[s]]; each may be null.
extern "C" void kda_forward(i64 sequences, i64 heads, i64 dk, i64 dv, float bound, const i64* cu,
                            const float* q, const float* k, const float* v, const float* z,
                            const float* beta, const float* log_rate, const float* bias,
                            const i64* rows, const float* start, float* end, float* o) {
  const kda::Inputs in{heads, dk, dv, bound, q, k, v, z, beta, log_rate, bias};
  kda::by_width(dv, [&](auto n) { kda::forward<n()>(in, sequences, cu, rows, start, end, o); });
}

// dlog_rate and dbias: [sequences, heads, d_k], zeroed.
extern "C" void kda_backward(i64 sequences, i64 heads, i64 dk, i64 dv, float bound, const i64* cu,
                             const float* q, const float* k, const float* v, const float* z,
                             const float* beta, const float* log_rate, const float* bias,
                             const float* start, const float* dout, const float* dend, float* dq,
                             float* dkey, float* dvalue, float* dz, float* dbeta, float* dlog_rate,
                             float* dbias, float* dstart) {
  const kda::Inputs in{heads, dk, dv, bound, q, k, v, z, beta, log_rate, bias};
  const kda::Gradients d{dq, dkey, dvalue, dz, dbeta, dlog_rate, dbias, dstart};
  kda::by_width(dv, [&](auto n) { kda::backward<n()>(in, sequences, cu, start, dout, dend, d); });
}
