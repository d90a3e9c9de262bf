#include "simd.h"

extern "C" void situ_glu_forward(i64 n, float gate_cap, float up_cap, const float* gate,
                                 const float* up, float* y) {
  const float a = 1.f / gate_cap, b = 1.f / up_cap, caps = gate_cap * up_cap;
#pragma omp parallel for simd schedule(simd : static) if (parallel : n > PARALLEL)
  for (i64 i = 0; i < n; i++)
    y[i] = caps * fast_tanh(gate[i] * a) * sigmoid(gate[i]) * fast_tanh(up[i] * b);
}

extern "C" void situ_glu_backward(i64 n, float gate_cap, float up_cap, const float* gate,
                                  const float* up, const float* dy, float* dgate, float* dup) {
  const float a = 1.f / gate_cap, b = 1.f / up_cap;
#pragma omp parallel for simd schedule(simd : static) if (parallel : n > PARALLEL)
  for (i64 i = 0; i < n; i++) {
    const float g = fast_tanh(gate[i] * a), open = sigmoid(gate[i]), u = fast_tanh(up[i] * b);
    dgate[i] = dy[i] * up_cap * u * open * (1.f - g * g + gate_cap * g * (1.f - open));
    dup[i] = dy[i] * gate_cap * g * open * (1.f - u * u);
  }
}
