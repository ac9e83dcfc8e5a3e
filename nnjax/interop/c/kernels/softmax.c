/* Activations of whole rows of quantised values. Each has a fixed output scale. */

#include <stdint.h>

/* For each distance to a row's maximum, its exponential in Q31. Beyond `count`, that is 0. */
typedef struct {
  const int32_t *exponentials;
  int32_t count;
} exp_table_t;

static inline int32_t exponential_at(const exp_table_t *table, int32_t distance) {
  return distance < table->count ? table->exponentials[distance] : 0;
}

/* In Q12.19. */
static int32_t sum_of_exponentials(const exp_table_t *table, const int8_t *x, int32_t size,
                                   int32_t largest) {
  int32_t sum = 0;
  for (int32_t i = 0; i < size; i++) {
    sum += rounding_divide_by_pot(exponential_at(table, largest - x[i]), 12);
  }
  return sum;
}

static void softmax_int8(const int8_t *x, int8_t *y, int32_t rows, int32_t size,
                         const exp_table_t *table) {
  for (; rows > 0; rows--, x += size, y += size) {
    const int32_t largest = largest_int8(x, size, 1);
    const int32_t sum = sum_of_exponentials(table, x, size, largest);
    const int32_t zeros = count_leading_zeros(sum);
    const int32_t inverse = one_over_one_plus(shift_left(sum, zeros) & INT32_MAX);
    for (int32_t i = 0; i < size; i++) {
      const int32_t p = rounding_doubling_high_mul(exponential_at(table, largest - x[i]), inverse);
      y[i] = saturate_to_int8(rounding_divide_by_pot(p, 35 - zeros) - 128);
    }
  }
}

/* The natural logarithm in Q5.26 of a Q12.19 number of at least 1. It is split into a power of
   the root of two, and a rest for a rational function. */
static int32_t logarithm(int32_t x) {
  const int32_t root = 1518500250, fourth_root = 1805811301; /* of 1/2 */
  const int32_t zeros = count_leading_zeros(x);
  const int32_t other_zeros = count_leading_zeros(rounding_doubling_high_mul(x, root)) - 1;
  const int64_t first = 2 * (int64_t)rounding_doubling_high_mul(shift_left(x, zeros - 1), root);
  const int64_t second = (int64_t)x << other_zeros, least = first < second ? first : second;
  const int32_t rest = least < INT32_MAX ? (int32_t)least : INT32_MAX;
  const int32_t octaves = clamp((12 - zeros) * 0x2000000 + 0x800000,
                                (12 - other_zeros) * 0x2000000 - 0x800000, INT32_MAX);
  const int32_t mean = (int32_t)(((int64_t)rest + fourth_root + 1) >> 1);
  const int32_t distance = 2 * (rest - fourth_root);
  const int32_t square = rounding_doubling_high_mul(distance, distance);
  const int32_t cube = rounding_doubling_high_mul(distance, square);
  const int32_t numerator =
      rounding_doubling_high_mul(distance, rest) + rounding_doubling_high_mul(cube, 117049297);
  const int32_t factor = 1057819769 + distance + rounding_doubling_high_mul(square, 127690142);
  const int32_t denominator =
      rounding_doubling_high_mul(mean, factor) + rounding_doubling_high_mul(distance, 638450708);
  const int32_t fraction = rounding_doubling_high_mul(rounding_divide_by_pot(numerator, 6),
                                                      one_over_one_plus(denominator));
  return 2 * (rounding_doubling_high_mul(octaves, 1488522236) + fraction); /* ln 2 */
}

/* `scaling` takes a distance to Q5.26, which holds those below `reach`. */
static void log_softmax_int8(const int8_t *x, int8_t *y, int32_t rows, int32_t size,
                             const exp_table_t *table, const scaling_t *scaling, int32_t reach) {
  for (; rows > 0; rows--, x += size, y += size) {
    const int32_t largest = largest_int8(x, size, 1);
    const int32_t log_sum = logarithm(sum_of_exponentials(table, x, size, largest));
    for (int32_t i = 0; i < size; i++) {
      const int32_t distance = largest - x[i];
      const int32_t exponent = distance < reach ? scaled(-distance, *scaling) : INT32_MIN;
      /* Below -16, the output saturates. */
      const int32_t logit = clamp(exponent, -0x40000000, 0) - log_sum;
      y[i] = saturate_to_int8(rounding_divide_by_pot(logit, 22) + 127);
    }
  }
}

/* Interpolates in a table of 513 entries, at a position from 0 to 65535. */
static inline int32_t interpolate(const int16_t *table, int32_t position) {
  const int32_t at = clamp(position, 0, 65535), left = table[at >> 7];
  return left + rounding_right_shift((table[(at >> 7) + 1] - left) * (at & 127), 7);
}

/* The tables are of exp from -10 to 0, and of 1 / x from 1 to 2. */
static void softmax_int16(const int16_t *x, int16_t *y, int32_t rows, int32_t size,
                          const scaling_t *scaling, const int16_t *exponentials,
                          const int16_t *inverses) {
  for (; rows > 0; rows--, x += size, y += size) {
    const int32_t largest = largest_int16(x, size, 1);
    int32_t sum = 0;
    for (int32_t i = 0; i < size; i++) {
      y[i] = (int16_t)interpolate(exponentials, scaled(x[i] - largest, *scaling) + 65535);
      sum += y[i];
    }
    const int32_t zeros = count_leading_zeros(sum);
    const int32_t position = rounding_right_shift(shift_left(sum, zeros - 1), 14) - 65536;
    const int32_t inverse = interpolate(inverses, position);
    for (int32_t i = 0; i < size; i++) {
      y[i] = saturate_to_int16(rounding_right_shift(y[i] * inverse, 31 - zeros));
    }
  }
}

/* exp(x) for x <= 0, rounded as glibc rounds it, whatever the board's own library does.
   `octave` has 2^(i / 32) for each i below 32. */
static float portable_exp(float x, const double *octave) {
  const double octaves = (double)(x < -110.0f ? -110.0f : x) * 1.4426950408889634;
  const int32_t steps = (int32_t)(octaves * 32 - 0.5);
  const double rest = octaves - steps / 32.0;
  double y = (0.05550361559341535 * rest + 0.2402284522445722) * rest + 0.6931471806916203;
  y = (y * rest + 1) * octave[steps & 31];
  for (int32_t halvings = -(steps >> 5); halvings > 0; halvings--) y *= 0.5;
  return (float)y;
}

/* `volatile` keeps the compiler from fusing a product with the subtraction. */
static float exp_of_difference(int32_t steps, int32_t most_steps, float scale,
                               const double *octave) {
  volatile float logit = (float)steps * scale, largest = (float)most_steps * scale;
  return portable_exp(logit - largest, octave);
}

/* For rows whose sum would overflow in fixed point. */
static void long_softmax_T(const T *x, T *y, int32_t rows, int32_t size, float scale,
                           int32_t zero_point, float y_scale, int32_t y_zero_point,
                           const double *octave) {
  for (; rows > 0; rows--, x += size, y += size) {
    const int32_t most = largest_T(x, size, 1) - zero_point;
    float sum = 0.0f;
    for (int32_t i = 0; i < size; i++)
      sum += exp_of_difference(x[i] - zero_point, most, scale, octave);
    for (int32_t i = 0; i < size; i++) {
      const float power = exp_of_difference(x[i] - zero_point, most, scale, octave);
      y[i] = quantized_T(power / sum, y_scale, y_zero_point);
    }
  }
}

static void l2_normalization_int8(const int8_t *x, int8_t *y, int32_t rows, int32_t size,
                                  int32_t zero_point) {
  for (; rows > 0; rows--, x += size, y += size) {
    uint32_t sum = 0;
    for (int32_t i = 0; i < size; i++) sum += (uint32_t)((x[i] - zero_point) * (x[i] - zero_point));
    scaling_t inverse = inverse_sqrt((int32_t)sum);
    inverse.shift += 7;
    for (int32_t i = 0; i < size; i++) y[i] = saturate_to_int8(scaled(x[i] - zero_point, inverse));
  }
}
