/* Multiplying one pixel of floats by weights that may stay compressed in flash.

   Weights: a row of `depth` for each unit. Integers are scaled when their sums are finished. */

#include <stdint.h>
#include <string.h>

typedef float (*weight_decoder_t)(const void *values, int32_t index);

NNJAX_STEP float float_with_bits(uint32_t bits) {
  float value;
#if defined(__GNUC__)
  __builtin_memcpy(&value, &bits, sizeof value);
#else
  memcpy(&value, &bits, sizeof value);
#endif
  return value;
}

static inline float float32_weight(const void *values, int32_t index) {
  return ((const float *)values)[index];
}

static inline float bfloat16_weight(const void *values, int32_t index) {
  return float_with_bits((uint32_t)((const uint16_t *)values)[index] << 16);
}

/* The bits move to their places in a float32, whose exponent has a bias that is 112 greater. */
static inline float float16_weight(const void *values, int32_t index) {
  const uint32_t bits = (uint32_t)((const int16_t *)values)[index] << 13;
  return float_with_bits(bits & 0x8FFFFFFF) * 5.192296858534828e33f;
}

static inline float int8_weight(const void *values, int32_t index) {
  return (float)((const int8_t *)values)[index];
}

/* Two to a byte, the first in the low nibble. */
static inline float int4_weight(const void *values, int32_t index) {
  const int8_t byte = ((const int8_t *)values)[index >> 1];
  return (float)((index & 1 ? byte : low_nibble(byte)) >> 4);
}

NNJAX_STEP void multiply_floats(weight_cursor_t *weights, const void *pixel, int32_t units,
                                unit_sums_t *sums, weight_decoder_t decode) {
  const void *w = weights->values;
  const float *x = (const float *)pixel;
  const int32_t depth = weights->depth;
  int32_t unit = 0, start = weights->start;
  for (; unit + 4 <= units; unit += 4, start += 4 * depth) {
    float a = 0, b = 0, c = 0, d = 0;
    for (int32_t k = 0; k < depth; k++) {
      a += x[k] * decode(w, start + k);
      b += x[k] * decode(w, start + depth + k);
      c += x[k] * decode(w, start + 2 * depth + k);
      d += x[k] * decode(w, start + 3 * depth + k);
    }
    sums->of_float32[unit] = a;
    sums->of_float32[unit + 1] = b;
    sums->of_float32[unit + 2] = c;
    sums->of_float32[unit + 3] = d;
  }
  for (; unit < units; unit++, start += depth) {
    float own = 0;
    for (int32_t k = 0; k < depth; k++) own += x[k] * decode(w, start + k);
    sums->of_float32[unit] = own;
  }
  weights->start = start;
}

static void multiply_floats_by_float32(weight_cursor_t *weights, const void *pixel, int32_t units,
    unit_sums_t *sums) {
  multiply_floats(weights, pixel, units, sums, float32_weight);
}

static void multiply_floats_by_bfloat16(weight_cursor_t *weights, const void *pixel, int32_t units,
    unit_sums_t *sums) {
  multiply_floats(weights, pixel, units, sums, bfloat16_weight);
}

static void multiply_floats_by_float16(weight_cursor_t *weights, const void *pixel, int32_t units,
    unit_sums_t *sums) {
  multiply_floats(weights, pixel, units, sums, float16_weight);
}

static void multiply_floats_by_int8(weight_cursor_t *weights, const void *pixel, int32_t units,
    unit_sums_t *sums) {
  multiply_floats(weights, pixel, units, sums, int8_weight);
}

static void multiply_floats_by_int4(weight_cursor_t *weights, const void *pixel, int32_t units,
    unit_sums_t *sums) {
  multiply_floats(weights, pixel, units, sums, int4_weight);
}

