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

/* The real number multiplier * 2^(shift - 31). */
typedef struct {
  int32_t multiplier, shift;
} scaling_t;

static inline int32_t scaled(int32_t x, scaling_t by) {
  return multiply_by_quantized_multiplier(x, by.multiplier, by.shift);
}

/* From an integer result to a quantised output: a scaling, a zero point and the output's range. */
typedef struct {
  scaling_t scaling;
  int32_t zero_point, low, high;
} output_stage_t;

static inline int32_t to_output(int32_t x, const output_stage_t *stage) {
  const int32_t zero = stage->zero_point;
  return clamp(scaled(x, stage->scaling), stage->low - zero, stage->high - zero) + zero;
}

/* x / 2^bits, rounded to nearest with ties upward. */
static inline int32_t rounding_right_shift(int32_t x, int32_t bits) {
  return bits > 0 ? ((x >> (bits - 1)) + 1) >> 1 : x;
}

/* The number of zero bits before the first one of a positive number. */
static inline int32_t count_leading_zeros(int32_t x) {
  int32_t zeros = 1;
  for (; zeros < 32 && x < 0x40000000; x *= 2) zeros++;
  return zeros;
}

/* 1 / (1 + x) in Q31, for x from 0 to 1, by three steps of Newton's method. */
static int32_t one_over_one_plus(int32_t x) {
  const int32_t half = (x >> 1) + 0x40000000;
  int32_t estimate = 1515870810 + rounding_doubling_high_mul(half, -1010580540); /* 12/17, 8/17 */
  for (int32_t step = 0; step < 3; step++) {
    const int32_t error = 0x20000000 - rounding_doubling_high_mul(half, estimate);
    estimate += 4 * rounding_doubling_high_mul(estimate, error);
  }
  return estimate < 0x40000000 ? 2 * estimate : INT32_MAX;
}

/* 1 / sqrt(x) for a positive integer, by five steps of Newton's method in Q3.28. */
static scaling_t inverse_sqrt(int32_t x) {
  scaling_t result = {INT32_MAX, 0};
  if (x <= 1) return result;
  const int32_t pairs = (count_leading_zeros(x) - 3) >> 1;
  const int32_t half = (int32_t)(((uint64_t)x << (2 * pairs + 2)) >> 4);
  int32_t estimate = 0x10000000;
  for (int32_t step = 0; step < 5; step++) {
    const int32_t square = rounding_doubling_high_mul(estimate, estimate);
    const int32_t cube = rounding_doubling_high_mul(square, estimate);
    estimate = 8 * (rounding_doubling_high_mul(estimate, 0x18000000) -
                    rounding_doubling_high_mul(half, cube < 0x2000000 ? cube * 64 : INT32_MAX));
  }
  result.multiplier = rounding_doubling_high_mul(estimate, 1518500250); /* sqrt(1/2) */
  result.multiplier = shift_left(result.multiplier, pairs > 11 ? pairs - 11 : 0);
  result.shift = pairs < 11 ? pairs - 11 : 0;
  return result;
}
