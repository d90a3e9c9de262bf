// Runs a list of kernel calls, and has the small operations that PyTorch would do between them.
#include <tuple>

#include "simd.h"

namespace program {
// Mirrors __init__.py. A real number is a constant with a double's bits.
struct Operand {
  i64 constant, per_token, variable;
};

// Calls a kernel with the operands that follow it in the code, and returns where they end.
using Step = const Operand* (*)(const Operand*, i64 tokens, const i64* variables);

template <class T>
T evaluate(const Operand& operand, i64 tokens, const i64* variables) {
  if constexpr (std::is_floating_point_v<T>) return bits<double>(operand.constant);
  else return (T)(operand.constant + operand.per_token * tokens + variables[operand.variable]);
}

struct Entry {
  Step step;
  const char* parameters;  // 'd' for each real one and 'q' for each other, as `struct` spells them.
};

template <auto KERNEL, class... T>
Entry entry(void (*)(T...)) {
  static constexpr char PARAMETERS[] = {(std::is_floating_point_v<T> ? 'd' : 'q')..., 0};
  const Step step = [](const Operand* next, i64 tokens, const i64* variables) {
    std::apply(KERNEL, std::tuple<T...>{evaluate<T>(*next++, tokens, variables)...});
    return next;
  };
  return {step, PARAMETERS};
}
}  // namespace program

// The code is a step and its operands for each call, and then a null.
extern "C" void run_program(const program::Operand* code, i64 tokens, const i64* variables) {
  while (code->constant) code = reinterpret_cast<program::Step>(code->constant)(code + 1, tokens, variables);
}

// to[to_rows[i]] = from[from_rows[i]], in bytes. Without an index the row is i.
extern "C" void copy_rows(i64 rows, i64 size, const char* from, i64 from_pitch, const i64* from_rows,
                          char* to, i64 to_pitch, const i64* to_rows) {
  for (i64 i = 0; i < rows; i++)
    std::memcpy(to + (to_rows ? to_rows[i] : i) * to_pitch, from + (from_rows ? from_rows[i] : i) * from_pitch, size);
}

// x += other. With a pitch of 0, that is one row.
extern "C" void add_rows(i64 rows, i64 n, float* x, const float* other, i64 pitch) {
  for (i64 i = 0; i < rows; i++) {
#pragma omp simd
    for (i64 c = 0; c < n; c++) x[i * n + c] += other[i * pitch + c];
  }
}

// gate = sigmoid(gate) · x, where x may be null.
extern "C" void sigmoid_times(i64 n, float* gate, const float* x) {
#pragma omp simd
  for (i64 i = 0; i < n; i++) gate[i] = sigmoid(gate[i]);
  if (!x) return;
#pragma omp simd
  for (i64 i = 0; i < n; i++) gate[i] *= x[i];
}

// In the gate's place.
extern "C" void swiglu(i64 n, float* gate, const float* up) {
#pragma omp parallel for simd schedule(simd : static) if (parallel : n > PARALLEL)
  for (i64 i = 0; i < n; i++) gate[i] = gate[i] * sigmoid(gate[i]) * up[i];
}

// Llama's RoPE, in place. x: [rows, heads, 2 * half]; cos, sin: [rows, half].
extern "C" void rotate_halves(i64 rows, i64 heads, i64 half, const float* cos, const float* sin, float* x) {
  for (i64 i = 0; i < rows; i++, cos += half, sin += half)
    for (i64 h = 0; h < heads; h++, x += 2 * half) {
#pragma omp simd
      for (i64 c = 0; c < half; c++) {
        const float a = x[c], b = x[half + c];
        x[c] = a * cos[c] - b * sin[c], x[half + c] = b * cos[c] + a * sin[c];
      }
    }
}
