/* Matrix multiplication of two arrays, neither of which is a weight. */

#include <stdint.h>

/* Multiplies (rows, depth) by (depth, columns) in each cell of a batch. */
typedef struct {
  axes_t shape, a, b;
  int32_t rows, depth, columns;
  int32_t b_depth_stride, b_column_stride;
  int32_t a_zero_point, b_zero_point;
  output_stage_t output;
} batch_matmul_params_t;

static inline float dot_of_float32(const batch_matmul_params_t *p, const float *a, const float *b) {
  float sum = 0.0f;
  for (int32_t k = 0; k < p->depth; k++) sum += a[k] * b[k * p->b_depth_stride];
  return sum;
}

static inline int8_t dot_of_int8(const batch_matmul_params_t *p, const int8_t *a, const int8_t *b) {
  int32_t sum = 0;
  for (int32_t k = 0; k < p->depth; k++) {
    sum += (a[k] - p->a_zero_point) * (b[k * p->b_depth_stride] - p->b_zero_point);
  }
  return (int8_t)to_output(sum, &p->output);
}

static inline int16_t dot_of_int16(const batch_matmul_params_t *p, const int16_t *a,
                                   const int16_t *b) {
  const scaling_t scaling = p->output.scaling;
  int64_t sum = 0;
  for (int32_t k = 0; k < p->depth; k++) sum += (int32_t)a[k] * b[k * p->b_depth_stride];
  return saturate_to_int16(multiply_by_reduced_multiplier(sum, scaling.multiplier, scaling.shift));
}

static void batch_matmul_T(const batch_matmul_params_t *p, const T *a, const T *b, T *y) {
  FOR_EACH_CELL(p->shape) {
    const T *left = a + CELL(p->a), *right = b + CELL(p->b);
    for (int32_t i = 0; i < p->rows; i++, left += p->depth) {
      for (int32_t j = 0; j < p->columns; j++) {
        *y++ = dot_of_T(p, left, right + j * p->b_column_stride);
      }
    }
  }
}
