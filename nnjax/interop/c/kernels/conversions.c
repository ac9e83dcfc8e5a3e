/* Converting between types and scales. */

#include <stdint.h>

/* y = x / scale + zero_point, rounded with ties away from zero. NaN becomes the least value. */
static void quantize_to_T(const float *x, T *y, int32_t size, float scale, int32_t zero_point) {
  for (int32_t i = 0; i < size; i++) {
    const float ratio = x[i] / scale;
    const float steps = ratio > 131072.0f ? 131072.0f : ratio > -131072.0f ? ratio : -131072.0f;
    const int32_t halves = (int32_t)(steps * 2.0f);
    y[i] = saturate_to_T(halves - halves / 2 + zero_point);
  }
}

static void dequantize_T(const T *x, float *y, int32_t size, float scale, int32_t zero_point) {
  for (int32_t i = 0; i < size; i++) y[i] = (float)(x[i] - zero_point) * scale;
}

static void requantize_T_to_U(const T *x, U *y, int32_t size, int32_t x_zero_point,
                              int32_t multiplier, int32_t shift, int32_t y_zero_point) {
  for (int32_t i = 0; i < size; i++) {
    const int32_t steps = multiply_by_quantized_multiplier(x[i] - x_zero_point, multiplier, shift);
    y[i] = saturate_to_U(clamp(steps, -131072, 131072) + y_zero_point);
  }
}

static void cast_T_to_U(const T *x, U *y, int32_t size) {
  for (int32_t i = 0; i < size; i++) y[i] = (U)x[i];
}

/* Rounds toward zero and saturates. NaN becomes 0. */
static void truncate_to_T(const float *x, T *y, int32_t size) {
  const T least = (T)(-T_MAX - 1) < 0 ? (T)(-T_MAX - 1) : 0;
  for (int32_t i = 0; i < size; i++) {
    const float value = x[i];
    y[i] = value >= (float)T_MAX ? T_MAX : value > (float)least ? (T)value : value < 0 ? least : 0;
  }
}

static void is_nonzero_T(const T *x, uint8_t *y, int32_t size) {
  for (int32_t i = 0; i < size; i++) y[i] = x[i] != 0;
}
