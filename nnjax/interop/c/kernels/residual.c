/* Adding two arrays of one shape, alone or as the last stage of a convolution. */

#include <stdint.h>

/* Integers are added at a much finer scale. The coarser term reaches that by a shift alone, and
   the finer one by a multiplier. */
typedef struct {
  int32_t is_swapped; /* whether b is the coarser term */
  int32_t coarse_zero_point, fine_zero_point, fine_multiplier, fine_shift;
  int32_t multiplier, shift, zero_point, low, high;
  float float_low, float_high;
} residual_add_t;

/* Both shifts are negative. */
static void add_residual_int8(const residual_add_t *add, const int8_t *a, const int8_t *b,
                              int8_t *y, int32_t size) {
  const residual_add_t own = *add;
  const int8_t *coarse = own.is_swapped ? b : a, *fine = own.is_swapped ? a : b;
#if NNJAX_HELIUM
  helium_add(&own, coarse, fine, y, size);
#else
  for (int32_t i = 0; i < size; i++) {
    const int32_t term = (fine[i] - own.fine_zero_point) * 0x100000;
    const int32_t halves = scale_to_halves(term, own.fine_multiplier, own.fine_shift);
    const int32_t sum = (halves + 1 + (coarse[i] - own.coarse_zero_point) * 0x100000) >> 1;
    y[i] = scale_to_int8(sum, own.multiplier, own.shift, own.zero_point);
  }
#endif
  if (add->low == INT8_MIN && add->high == INT8_MAX) return;
  for (int32_t i = 0; i < size; i++) y[i] = (int8_t)clamp(y[i], add->low, add->high);
}

static void add_residual_int16(const residual_add_t *add, const int16_t *a, const int16_t *b,
                               int16_t *y, int32_t size) {
  const residual_add_t own = *add;
  const int16_t *coarse = own.is_swapped ? b : a, *fine = own.is_swapped ? a : b;
  for (int32_t i = 0; i < size; i++) {
    const int32_t term = (fine[i] - own.fine_zero_point) * 0x8000;
    const int32_t sum = (coarse[i] - own.coarse_zero_point) * 0x4000 +
                        multiply_by_quantized_multiplier(term, own.fine_multiplier, own.fine_shift);
    const int32_t steps = multiply_by_quantized_multiplier(sum, own.multiplier, own.shift);
    y[i] = (int16_t)clamp(steps + own.zero_point, own.low, own.high);
  }
}

static void add_residual_float32(const residual_add_t *add, const float *a, const float *b,
                                 float *y, int32_t size) {
  const float low = add->float_low, high = add->float_high;
  for (int32_t i = 0; i < size; i++) y[i] = clamp_float(a[i] + b[i], low, high);
}
