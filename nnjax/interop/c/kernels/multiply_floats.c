/* Multiplying one pixel of floats by weights that may stay compressed in flash.

   Integer weights are scaled when their sums are finished. */

#include <stdint.h>
#include <string.h>

typedef enum { NNJAX_FLOAT32, NNJAX_BFLOAT16, NNJAX_FLOAT16, NNJAX_INT8, NNJAX_INT4 } stored_as_t;

NNJAX_STEP float float_with_bits(uint32_t bits) {
  float value;
#if defined(__GNUC__)
  __builtin_memcpy(&value, &bits, sizeof value);
#else
  memcpy(&value, &bits, sizeof value);
#endif
  return value;
}

/* Takes the bits of a finite float16. */
NNJAX_STEP float from_float16(uint32_t bits) {
#if NNJAX_DSP && defined(__ARM_FP)
  float value;
  __asm__("vmov %0, %1\n vcvtb.f32.f16 %0, %0" : "=t"(value) : "r"(bits));
  return value;
#else
  /* A float32's exponent has a bias that is 112 greater. A subnormal counts steps of 2^-24. */
  const uint32_t sign = bits >> 15 << 31, size = bits & 0x7FFF;
  if (size >= 0x400) return float_with_bits(sign | ((size << 13) + ((uint32_t)112 << 23)));
  return (float)size * float_with_bits(sign | (uint32_t)(127 - 24) << 23);
#endif
}

/* int4 values lie two to a byte, the first in the low nibble. */
NNJAX_STEP int32_t int4_at(const int8_t *bytes, int32_t i) {
  return (i & 1 ? bytes[i >> 1] : low_nibble(bytes[i >> 1])) >> 4;
}

NNJAX_STEP float weight_at(stored_as_t format, const void *w, int32_t i) {
  if (format == NNJAX_FLOAT32) return ((const float *)w)[i];
  if (format == NNJAX_BFLOAT16) return float_with_bits((uint32_t)((const uint16_t *)w)[i] << 16);
  if (format == NNJAX_FLOAT16) return from_float16(((const uint16_t *)w)[i]);
  if (format == NNJAX_INT8) return (float)((const int8_t *)w)[i];
  return (float)int4_at((const int8_t *)w, i);
}

/* Weights: the rows of four units are interleaved, one weight at a time. The rows of any units
   that are left over follow as they are, each from the start of a byte. */
NNJAX_STEP void multiply_floats(weight_cursor_t *weights, const void *pixel, int32_t units,
                                unit_sums_t *sums, stored_as_t format, int32_t bits) {
  const uint8_t *w = (const uint8_t *)weights->values;
  const float *x = (const float *)pixel, *end = x + weights->depth;
  float *sum = sums->of_float32;
  for (; units >= 4; units -= 4, sum += 4) {
    const float *input = x;
    float a = 0, b = 0, c = 0, d = 0;
    do {
      const float value = *input++;
      a += value * weight_at(format, w, 0);
      b += value * weight_at(format, w, 1);
      c += value * weight_at(format, w, 2);
      d += value * weight_at(format, w, 3);
      w += bits / 2;
    } while (input != end);
    sum[0] = a;
    sum[1] = b;
    sum[2] = c;
    sum[3] = d;
  }
  for (; units; units--, w += (weights->depth * bits + 7) / 8) {
    float own = 0;
    for (int32_t k = 0; k < weights->depth; k++) own += x[k] * weight_at(format, w, k);
    *sum++ = own;
  }
  weights->values = w;
}

static void multiply_floats_by_float32(weight_cursor_t *weights, const void *pixel, int32_t units,
                                       unit_sums_t *sums) {
  multiply_floats(weights, pixel, units, sums, NNJAX_FLOAT32, 32);
}

static void multiply_floats_by_bfloat16(weight_cursor_t *weights, const void *pixel,
                                        int32_t units, unit_sums_t *sums) {
  multiply_floats(weights, pixel, units, sums, NNJAX_BFLOAT16, 16);
}

static void multiply_floats_by_float16(weight_cursor_t *weights, const void *pixel, int32_t units,
                                       unit_sums_t *sums) {
  multiply_floats(weights, pixel, units, sums, NNJAX_FLOAT16, 16);
}

static void multiply_floats_by_int8(weight_cursor_t *weights, const void *pixel, int32_t units,
                                    unit_sums_t *sums) {
  multiply_floats(weights, pixel, units, sums, NNJAX_INT8, 8);
}

static void multiply_floats_by_int4(weight_cursor_t *weights, const void *pixel, int32_t units,
                                    unit_sums_t *sums) {
  multiply_floats(weights, pixel, units, sums, NNJAX_INT4, 4);
}
