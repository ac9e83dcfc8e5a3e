/* Reductions of (outer, count, inner) along its middle axis. */

#include <stdint.h>

/* Sets each output to an expression of `first`, which points to the first of its values. */
#define REDUCE(type, expression)                   \
  for (; outer > 0; outer--, x += count * inner) { \
    for (int32_t j = 0; j < inner; j++) {          \
      const type *first = x + j;                   \
      *y++ = (expression);                         \
    }                                              \
  }

static inline int32_t index_of_largest_T(const T *x, int32_t count, int32_t stride) {
  int32_t best = 0;
  for (int32_t i = 1; i < count; i++)
    best = is_larger_T(x[i * stride], x[best * stride]) ? i : best;
  return best;
}

static inline int32_t index_of_smallest_T(const T *x, int32_t count, int32_t stride) {
  int32_t best = 0;
  for (int32_t i = 1; i < count; i++)
    best = is_smaller_T(x[i * stride], x[best * stride]) ? i : best;
  return best;
}

static inline T largest_T(const T *x, int32_t count, int32_t stride) {
  return x[index_of_largest_T(x, count, stride) * stride];
}

static void reduce_max_T(const T *x, T *y, int32_t outer, int32_t count, int32_t inner) {
  REDUCE(T, largest_T(first, count, inner))
}

static void reduce_min_T(const T *x, T *y, int32_t outer, int32_t count, int32_t inner) {
  REDUCE(T, first[index_of_smallest_T(first, count, inner) * inner])
}

static void arg_max_T_to_U(const T *x, U *y, int32_t outer, int32_t count, int32_t inner) {
  REDUCE(T, index_of_largest_T(first, count, inner))
}

static void arg_min_T_to_U(const T *x, U *y, int32_t outer, int32_t count, int32_t inner) {
  REDUCE(T, index_of_smallest_T(first, count, inner))
}

/* The sum of x - zero_point, which wraps around. */
static inline int32_t total_T(const T *x, int32_t count, int32_t stride, int32_t zero_point) {
  uint32_t sum = (uint32_t)count * (uint32_t)-zero_point;
  for (int32_t i = 0; i < count; i++) sum += (uint32_t)x[i * stride];
  return (int32_t)sum;
}

static inline float total_float32(const float *x, int32_t count, int32_t stride) {
  float sum = 0.0f;
  for (int32_t i = 0; i < count; i++) sum += x[i * stride];
  return sum;
}

static void sum_float32(const float *x, float *y, int32_t outer, int32_t count, int32_t inner) {
  REDUCE(float, total_float32(first, count, inner))
}

static void mean_float32(const float *x, float *y, int32_t outer, int32_t count, int32_t inner) {
  REDUCE(float, total_float32(first, count, inner) / (float)count)
}

static void sum_int32(const int32_t *x, int32_t *y, int32_t outer, int32_t count, int32_t inner) {
  REDUCE(int32_t, total_int32(first, count, inner, 0))
}

/* A sum, or a mean if the output's scaling divides by the count. */
static void scaled_sum_T(const T *x, T *y, int32_t outer, int32_t count, int32_t inner,
                         int32_t zero_point, const output_stage_t *output) {
  REDUCE(T, (T)to_output(total_T(first, count, inner, zero_point), output))
}
