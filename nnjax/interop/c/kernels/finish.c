/* From a layer's sums to its outputs: the bias, the requantisation and the activation. */

#include <stdint.h>

/* For each type of input, that of a weight and that of a sum. */
typedef int8_t weight_for_int8;

typedef int8_t weight_for_int16;

typedef float weight_for_float32;

typedef int32_t sum_for_int8;

typedef int64_t sum_for_int16;

typedef float sum_for_float32;

typedef struct {
  const void *biases; /* int32, or int64 for int16 outputs */
  const int32_t *multipliers;
  const int8_t *shifts;
  int32_t step; /* 1 if each unit has its own multiplier and shift, and 0 if all share one */
  int32_t units, tile_pixels, zero_point, low, high;
  const int8_t *table; /* of an activation that follows, as for `look_up_int8`, or null */
} requantization_t;

/* The sum and the bias wrap around together, since each holds a part of the zero point. */
NNJAX_STEP int32_t with_bias(int32_t sum, int32_t bias) {
  return (int32_t)((uint32_t)sum + (uint32_t)bias);
}

/* `multiply_by_quantized_multiplier` for a multiplier of at least 2^30 and a negative shift, but
   for its last step: the result is (this + 1) >> 1. */
NNJAX_STEP int32_t scale_to_halves(int32_t x, int32_t multiplier, int32_t shift) {
#if NNJAX_DSP
  /* Twice the multiplier wraps around by 2^32, for which adding x makes up. */
  int32_t high;
  __asm__("smmlar %0, %1, %2, %1" : "=r"(high) : "r"(x), "r"(shift_left(multiplier, 1)));
#elif NNJAX_THUMB_1
  /* The Cortex-M0 has no long multiplication, so this works in halves of 16 bits. */
  const uint32_t x_low = (uint32_t)x & 0xFFFF, m_low = (uint32_t)multiplier & 0xFFFF;
  const int32_t first = (x >> 16) * (int32_t)m_low + (int32_t)(x_low * m_low >> 16);
  const uint32_t second = x_low * (uint32_t)(multiplier >> 16) + 0x4000 + (first & 0x7FFF);
  const int32_t high = (x >> 16) * (multiplier >> 16) * 2 + (first >> 15) + (int32_t)(second >> 15);
#else
  const int32_t high = rounding_doubling_high_mul(x, multiplier);
#endif
  return (high + (high >> 31)) >> ~shift; /* one less if negative, so that ties go away from 0 */
}

NNJAX_STEP int8_t scale_to_int8(int32_t x, int32_t multiplier, int32_t shift, int32_t zero_point) {
  int32_t y = scale_to_halves(x, multiplier, shift) + (2 * zero_point + 1);
#if NNJAX_DSP
  __asm__("ssat %0, #8, %1, asr #1" : "=r"(y) : "r"(y));
  return (int8_t)y;
#else
  y >>= 1;
  return (int8_t)((int8_t)y == y ? y : (y >> 31) ^ 127);
#endif
}

/* Takes any multiplier and any activation. */
static void finish_int8(const void *parameters, int32_t unit, int32_t units, int32_t pixels,
                        const unit_sums_t *sums, void *y) {
  const requantization_t *q = (const requantization_t *)parameters;
  for (int32_t i = 0; i < units; i++, unit++) {
    const int32_t bias = ((const int32_t *)q->biases)[unit], own = unit * q->step;
    for (int32_t slot = 0; slot < pixels; slot++) {
      const int32_t sum = with_bias(sums->of_int8[i * q->tile_pixels + slot], bias);
      int32_t steps = multiply_by_quantized_multiplier(sum, q->multipliers[own], q->shifts[own]);
      steps = clamp(steps, q->low - q->zero_point, q->high - q->zero_point);
      steps += q->zero_point;
      ((int8_t *)y)[slot * q->units + i] = q->table ? q->table[steps + 128] : (int8_t)steps;
    }
  }
}

/* Callers pass a constant for `has_table`, so that no loop tests it. */
NNJAX_STEP int8_t activated(int8_t y, const int8_t *table, int has_table) {
  return has_table ? (table + 128)[y] : y;
}

/* The usual case for one pixel: all shifts are negative, and only int8's range clamps. */
NNJAX_STEP void finish_pixel(const requantization_t *q, int32_t unit, int32_t units,
                             const unit_sums_t *sums, int8_t *y, int has_table) {
  const int32_t step = q->step, zero_point = q->zero_point;
  const int32_t *sum = sums->of_int8, *bias = (const int32_t *)q->biases + unit;
  const int32_t *multiplier = q->multipliers + unit * step;
  const int8_t *shift = q->shifts + unit * step, *table = q->table;
#if NNJAX_HELIUM
  if (step) {
    helium_finish_pixel(sum, bias, multiplier, shift, zero_point, units, y);
  } else {
    helium_finish_alike(sum, bias, *multiplier, *shift, zero_point, units, y);
  }
  if (has_table) helium_look_up(y, y, units, table);
#else
  const int8_t *end = y + units;
  if (step) {
    do {
      const int32_t total = with_bias(*sum++, *bias++);
      const int8_t own = scale_to_int8(total, *multiplier++, *shift++, zero_point);
      *y++ = activated(own, table, has_table);
    } while (y != end);
  } else {
    const int32_t shared_multiplier = *multiplier, shared_shift = *shift;
    do {
      const int32_t total = with_bias(*sum++, *bias++);
      const int8_t own = scale_to_int8(total, shared_multiplier, shared_shift, zero_point);
      *y++ = activated(own, table, has_table);
    } while (y != end);
  }
#endif
}

/* The same case for a tile of four pixels. */
NNJAX_STEP void finish_tile(const requantization_t *q, int32_t unit, int32_t units, int32_t pixels,
                            const unit_sums_t *sums, int8_t *y, int has_table) {
  if (pixels < 4) {
    finish_int8(q, unit, units, pixels, sums, y);
    return;
  }
  const int32_t step = q->step, width = q->units, zero_point = q->zero_point;
  const int32_t *sum = sums->of_int8, *biases = (const int32_t *)q->biases + unit;
  const int32_t *multipliers = q->multipliers + unit * step;
  const int8_t *shifts = q->shifts + unit * step, *table = q->table;
#if NNJAX_HELIUM
  if (step) {
    helium_finish_tile(sum, biases, multipliers, shifts, zero_point, units, y, width);
    for (int32_t i = 0; has_table && i < 4; i++, y += width) helium_look_up(y, y, units, table);
    return;
  }
#endif
  for (const int8_t *end = y + units; y != end; y++, sum += 4) {
    const int32_t bias = *biases++, multiplier = *multipliers, shift = *shifts;
    multipliers += step;
    shifts += step;
    int8_t own = scale_to_int8(with_bias(sum[0], bias), multiplier, shift, zero_point);
    y[0] = activated(own, table, has_table);
    own = scale_to_int8(with_bias(sum[1], bias), multiplier, shift, zero_point);
    y[width] = activated(own, table, has_table);
    own = scale_to_int8(with_bias(sum[2], bias), multiplier, shift, zero_point);
    y[2 * width] = activated(own, table, has_table);
    own = scale_to_int8(with_bias(sum[3], bias), multiplier, shift, zero_point);
    y[3 * width] = activated(own, table, has_table);
  }
}

static void finish_int8_pixel(const void *parameters, int32_t unit, int32_t units,
                              int32_t pixels, const unit_sums_t *sums, void *y) {
  (void)pixels;
  finish_pixel((const requantization_t *)parameters, unit, units, sums, (int8_t *)y, 0);
}

static void finish_int8_pixel_by_table(const void *parameters, int32_t unit, int32_t units,
                                       int32_t pixels, const unit_sums_t *sums, void *y) {
  (void)pixels;
  finish_pixel((const requantization_t *)parameters, unit, units, sums, (int8_t *)y, 1);
}

static void finish_int8_tile(const void *parameters, int32_t unit, int32_t units,
                             int32_t pixels, const unit_sums_t *sums, void *y) {
  finish_tile((const requantization_t *)parameters, unit, units, pixels, sums, (int8_t *)y, 0);
}

static void finish_int8_tile_by_table(const void *parameters, int32_t unit, int32_t units,
                                      int32_t pixels, const unit_sums_t *sums, void *y) {
  finish_tile((const requantization_t *)parameters, unit, units, pixels, sums, (int8_t *)y, 1);
}

static void finish_int16(const void *parameters, int32_t unit, int32_t units, int32_t pixels,
                         const unit_sums_t *sums, void *y) {
  const requantization_t *q = (const requantization_t *)parameters;
  (void)pixels;
  for (int32_t i = 0; i < units; i++, unit++) {
    const int64_t sum = sums->of_int16[i] + ((const int64_t *)q->biases)[unit];
    const int32_t own = unit * q->step;
    const int32_t steps = multiply_by_reduced_multiplier(sum, q->multipliers[own], q->shifts[own]);
    ((int16_t *)y)[i] = (int16_t)clamp(steps + q->zero_point, q->low, q->high);
  }
}

typedef struct {
  const float *biases, *scales; /* either may be null */
  int32_t step;                 /* 1 if each unit has its own scale, and 0 if all share one */
  float low, high;
} float_finish_t;

static void finish_float32(const void *parameters, int32_t unit, int32_t units, int32_t pixels,
                           const unit_sums_t *sums, void *y) {
  const float_finish_t own = *(const float_finish_t *)parameters;
  (void)pixels;
  for (int32_t i = 0; i < units; i++, unit++) {
    float sum = sums->of_float32[i];
    if (own.scales) sum *= own.scales[unit * own.step];
    if (own.biases) sum += own.biases[unit];
    ((float *)y)[i] = clamp_float(sum, own.low, own.high);
  }
}
