/* Fixed-point arithmetic as gemmlowp and tflite-micro do it, under their names for it. */

#include <stdint.h>

static inline int32_t clamp(int32_t x, int32_t low, int32_t high) {
  return x < low ? low : x > high ? high : x;
}

static inline T saturate_to_T(int32_t x) { return (T)clamp(x, T_MIN, T_MAX); }

/* x * 2^bits, which wraps around. C leaves a left shift of a negative number undefined. */
static inline int32_t shift_left(int32_t x, int32_t bits) { return (int32_t)((uint32_t)x << bits); }

/* The product of two Q31 numbers, rounded to Q31 with ties upward. */
static inline int32_t rounding_doubling_high_mul(int32_t a, int32_t b) {
  return (int32_t)(((int64_t)a * b + 0x40000000) >> 31);
}

/* x / 2^bits, rounded to nearest with ties away from zero. bits lies from 0 to 31. */
static inline int32_t rounding_divide_by_pot(int32_t x, int32_t bits) {
  const int32_t mask = (int32_t)(((uint32_t)1 << bits) - 1);
  return (x >> bits) + ((x & mask) > (mask >> 1) + (x < 0));
}

/* x * multiplier * 2^(shift - 31), rounded twice. */
static inline int32_t multiply_by_quantized_multiplier(int32_t x, int32_t multiplier,
                                                       int32_t shift) {
  if (shift > 0) return rounding_doubling_high_mul(shift_left(x, shift), multiplier);
  return rounding_divide_by_pot(rounding_doubling_high_mul(x, multiplier), -shift);
}

/* The same for a sum of up to 48 bits, with the multiplier cut to 16. It is rounded once. */
static inline int32_t multiply_by_reduced_multiplier(int64_t x, int32_t multiplier, int32_t shift) {
  const int32_t reduced = multiplier < 0x7FFF0000 ? (multiplier + 0x8000) >> 16 : 0x7FFF;
  const int64_t y = (x * reduced + ((int64_t)1 << (14 - shift))) >> (15 - shift);
  return y < -0x40000000 ? -0x40000000 : y > 0x40000000 ? 0x40000000 : (int32_t)y;
}

/* Clamps a float, and keeps NaN. */
static inline float clamp_float(float x, float low, float high) {
  return x < low ? low : x > high ? high : x;
}
