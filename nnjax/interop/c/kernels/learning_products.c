/* Learning: strided products, for arithmetic, sums, moving values, and their gradients. */

#include <stdint.h>

/* An operand stands for `(value - zero_point) * scale`. Each axis is four numbers: its size, and
 * the strides of y, a and b. A stride of 0 repeats an operand, or sums into y. */
typedef struct {
  const int32_t *axes;
  int32_t rank, rows, accumulates, y_start, a_start, b_start;
  float a_zero_point, b_zero_point, scale;
} strided_product;

/* `y = a * b`, or `y += a * b`. */
static void strided_product_of_T_and_U(const strided_product *p, const T *a, const U *b, float *y) {
  const int32_t *last = p->axes + 4 * (p->rank - 1);
  const float a_zero_point = p->a_zero_point, b_zero_point = p->b_zero_point, scale = p->scale;
  for (int32_t row = 0; row < p->rows; row++) {
    int32_t to = p->y_start, i = p->a_start, j = p->b_start, rest = row;
    for (const int32_t *axis = last; axis != p->axes;) {
      axis -= 4;
      const int32_t position = rest % axis[0];
      rest /= axis[0];
      to += position * axis[1];
      i += position * axis[2];
      j += position * axis[3];
    }
    for (int32_t n = last[0]; n > 0; n--, to += last[1], i += last[2], j += last[3]) {
      const float product = ((float)a[i] - a_zero_point) * scale * ((float)b[j] - b_zero_point);
      y[to] = p->accumulates ? y[to] + product : product;
    }
  }
}

static void clear_floats(float *y, int32_t size) {
  for (int32_t i = 0; i < size; i++) y[i] = 0.0f;
}

/* 1 for each real value of a sequence, and 0 for its padding. */
static void flag_real_values(const int32_t *thresholds, int32_t size, const int32_t *length,
                             float *y) {
  for (int32_t i = 0; i < size; i++) y[i] = thresholds[i] < *length ? 1.0f : 0.0f;
}
