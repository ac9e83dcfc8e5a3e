/* Converting between types and scales. */

#include <stdint.h>
#include <string.h>

/* y = x / scale + zero_point, rounded with ties away from zero. NaN becomes the least value. */
static inline T quantized_T(float x, float scale, int32_t zero_point) {
  const float ratio = x / scale;
  const float steps = ratio > 131072.0f ? 131072.0f : ratio > -131072.0f ? ratio : -131072.0f;
  const int32_t halves = (int32_t)(steps * 2.0f);
  return saturate_to_T(halves - halves / 2 + zero_point);
}

static void quantize_to_T(const float *x, T *y, int32_t size, float scale, int32_t zero_point) {
  for (int32_t i = 0; i < size; i++) y[i] = quantized_T(x[i], scale, zero_point);
}

static void dequantize_T(const T *x, float *y, int32_t size, float scale, int32_t zero_point) {
  for (int32_t i = 0; i < size; i++) y[i] = (float)(x[i] - zero_point) * scale;
}

static void requantize_T_to_U(const T *x, U *y, int32_t size, int32_t zero_point,
                              const output_stage_t *output) {
  const output_stage_t stage = *output;
  for (int32_t i = 0; i < size; i++) y[i] = (U)to_output(x[i] - zero_point, &stage);
}

static void cast_T_to_U(const T *x, U *y, int32_t size) {
  for (int32_t i = 0; i < size; i++) y[i] = (U)x[i];
}

/* Rounds toward zero and saturates. NaN becomes 0. */
static void truncate_to_T(const float *x, T *y, int32_t size) {
  for (int32_t i = 0; i < size; i++) {
    const float value = x[i] == x[i] ? x[i] : 0.0f;
    y[i] = value >= (float)T_MAX ? T_MAX : value <= (float)T_MIN ? T_MIN : (T)value;
  }
}

static void is_nonzero_T(const T *x, uint8_t *y, int32_t size) {
  for (int32_t i = 0; i < size; i++) y[i] = x[i] != 0;
}

/* From the bits of finite float16 values. */
static void upcast_float16(const uint16_t *x, float *y, int32_t size) {
  for (int32_t i = 0; i < size; i++) {
    const int32_t exponent = x[i] >> 10 & 31, fraction = x[i] & 1023;
    const float units = exponent ? (float)(fraction + 1024) * (float)((int32_t)1 << (exponent - 1))
                                 : (float)fraction;
    y[i] = (x[i] >> 15 ? -units : units) * 5.9604645e-8f; /* 2^-24 */
  }
}

static void upcast_bfloat16(const uint16_t *x, float *y, int32_t size) {
  for (int32_t i = 0; i < size; i++) {
    const uint32_t bits = (uint32_t)x[i] << 16;
    memcpy(y + i, &bits, sizeof bits);
  }
}
