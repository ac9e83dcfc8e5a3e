/* Operators on two arrays, which broadcast against each other. */

#include <stdint.h>

typedef struct {
  axes_t shape, a, b;
} broadcast_t;

/* Sets each output to an expression of u, from a, and v, from b. */
#define COMBINE(type, expression)                  \
  FOR_EACH_CELL(p.shape) {                         \
    const type u = a[CELL(p.a)], v = b[CELL(p.b)]; \
    *y++ = (expression);                           \
  }

static void add_float32(const broadcast_t *params, const float *a, const float *b, float *y) {
  const broadcast_t p = *params;
  COMBINE(float, u + v)
}

static void sub_float32(const broadcast_t *params, const float *a, const float *b, float *y) {
  const broadcast_t p = *params;
  COMBINE(float, u - v)
}

static void mul_float32(const broadcast_t *params, const float *a, const float *b, float *y) {
  const broadcast_t p = *params;
  COMBINE(float, (u * v))
}

static void div_float32(const broadcast_t *params, const float *a, const float *b, float *y) {
  const broadcast_t p = *params;
  COMBINE(float, u / v)
}

static void squared_difference_float32(const broadcast_t *params, const float *a, const float *b,
                                       float *y) {
  const broadcast_t p = *params;
  COMBINE(float, (u - v) * (u - v))
}

static void prelu_float32(const broadcast_t *params, const float *a, const float *b, float *y) {
  const broadcast_t p = *params;
  COMBINE(float, u < 0.0f ? u * v : u)
}

/* Counters and positions wrap around, which C defines only for unsigned types. */
static void add_int32(const broadcast_t *params, const int32_t *a, const int32_t *b, int32_t *y) {
  const broadcast_t p = *params;
  COMBINE(int32_t, (int32_t)((uint32_t)u + (uint32_t)v))
}

static void sub_int32(const broadcast_t *params, const int32_t *a, const int32_t *b, int32_t *y) {
  const broadcast_t p = *params;
  COMBINE(int32_t, (int32_t)((uint32_t)u - (uint32_t)v))
}

static void mul_int32(const broadcast_t *params, const int32_t *a, const int32_t *b, int32_t *y) {
  const broadcast_t p = *params;
  COMBINE(int32_t, (int32_t)((uint32_t)u * (uint32_t)v))
}

/* Rounds toward zero. The divisors are counts, and one below 1 is taken as 1. */
static void div_int32(const broadcast_t *params, const int32_t *a, const int32_t *b, int32_t *y) {
  const broadcast_t p = *params;
  COMBINE(int32_t, v > 0 ? u / v : u)
}

/* Whether u takes the place of v as the largest value so far. */
static inline int is_larger_T(T u, T v) { return u > v; }

/* Whether u takes the place of v as the largest value so far. The first NaN stays. */
static inline int is_larger_float32(float u, float v) { return v == v && !(u <= v); }

static inline int is_smaller_T(T u, T v) { return u < v; }

static inline int is_smaller_float32(float u, float v) { return v == v && !(u >= v); }

static void maximum_T(const broadcast_t *params, const T *a, const T *b, T *y) {
  const broadcast_t p = *params;
  COMBINE(T, is_larger_T(u, v) ? u : v)
}

static void minimum_T(const broadcast_t *params, const T *a, const T *b, T *y) {
  const broadcast_t p = *params;
  COMBINE(T, is_smaller_T(u, v) ? u : v)
}

static void less_T(const broadcast_t *params, const T *a, const T *b, uint8_t *y) {
  const broadcast_t p = *params;
  COMBINE(T, u < v)
}

/* Both terms are shifted left and rescaled to one finer scale. `sign` is that of the second. */
typedef struct {
  axes_t shape, a, b;
  int32_t a_zero_point, b_zero_point, left_shift, sign;
  scaling_t a_scaling, b_scaling;
  output_stage_t output;
} terms_params_t;

static inline int32_t sum_of_terms(const terms_params_t *p, int32_t u, int32_t v) {
  return scaled(shift_left(u - p->a_zero_point, p->left_shift), p->a_scaling) +
         scaled(shift_left(v - p->b_zero_point, p->left_shift), p->b_scaling) * p->sign;
}

static void add_terms_T(const terms_params_t *params, const T *a, const T *b, T *y) {
  const terms_params_t p = *params;
  COMBINE(T, (T)to_output(sum_of_terms(&p, u, v), &p.output))
}

static void square_terms_T(const terms_params_t *params, const T *a, const T *b, T *y) {
  const terms_params_t p = *params;
  FOR_EACH_CELL(p.shape) {
    const int32_t difference = sum_of_terms(&p, a[CELL(p.a)], b[CELL(p.b)]);
    *y++ = (T)to_output(difference * difference, &p.output);
  }
}

typedef struct {
  axes_t shape, a, b;
  int32_t a_zero_point, b_zero_point;
  output_stage_t output;
} product_params_t;

static void product_T(const product_params_t *params, const T *a, const T *b, T *y) {
  const product_params_t p = *params;
  COMBINE(T, (T)to_output((u - p.a_zero_point) * (v - p.b_zero_point), &p.output))
}

typedef struct {
  axes_t shape, a, b;
  int32_t a_zero_point, b_zero_point;
  output_stage_t output, positive_output;
} prelu_params_t;

static void prelu_int8(const prelu_params_t *params, const int8_t *a, const int8_t *b, int8_t *y) {
  const prelu_params_t p = *params;
  FOR_EACH_CELL(p.shape) {
    const int32_t x = a[CELL(p.a)] - p.a_zero_point, slope = b[CELL(p.b)] - p.b_zero_point;
    *y++ = (int8_t)(x < 0 ? to_output(x * slope, &p.output) : to_output(x, &p.positive_output));
  }
}
