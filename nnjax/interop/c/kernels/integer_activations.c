/* Activations of one quantised value. For int8, each is a table. */

#include <stdint.h>

static void look_up_T(const int8_t *x, T *y, int32_t size, const T *table) {
#if NNJAX_HELIUM
  if (sizeof(T) == 1) {
    helium_look_up(x, y, size, table);
    return;
  }
#endif
  for (int32_t i = 0; i < size; i++) y[i] = table[x[i] + 128];
}

/* The entry at the sum of two values, counted from the least sum. */
static void look_up_sum_T(const int8_t *a, const int8_t *b, T *y, int32_t size, const T *table) {
  for (int32_t i = 0; i < size; i++) y[i] = table[a[i] + b[i] + 256];
}

/* A negative input is scaled by the magnitude of the slope, and then gets its sign. */
static void leaky_relu_int16(const int16_t *x, int16_t *y, int32_t size, const scaling_t *positive,
                             const scaling_t *negative, int32_t sign) {
  for (int32_t i = 0; i < size; i++) {
    y[i] = saturate_to_int16(x[i] < 0 ? sign * scaled(x[i], *negative) : scaled(x[i], *positive));
  }
}

static void abs_int16(const int16_t *x, int16_t *y, int32_t size, const scaling_t *scaling) {
  for (int32_t i = 0; i < size; i++) {
    const int32_t value = x[i];
    y[i] = saturate_to_int16(scaled(value < 0 ? -value : value, *scaling));
  }
}

/* The scaling applies to 2^20 / sqrt(x). An input that is not positive saturates the output. */
static void rsqrt_int16(const int16_t *x, int16_t *y, int32_t size, const scaling_t *scaling) {
  for (int32_t i = 0; i < size; i++) {
    const scaling_t root = inverse_sqrt(x[i]);
    const int32_t inverse =
        rounding_doubling_high_mul(shift_left(1, 20 + root.shift), root.multiplier);
    y[i] = saturate_to_int16(x[i] > 0 ? scaled(inverse, *scaling) : INT16_MAX);
  }
}

/* 256 values of the sigmoid in Q0.16, 1/24 apart. x * multiplier / 2^shift counts 1/12288ths. */
typedef struct {
  const uint16_t *knots;
  int32_t multiplier, shift;
} sigmoid_table_t;

static inline int32_t sigmoid_position(const sigmoid_table_t *table, int32_t x) {
  const int64_t half = ((int64_t)1 << table->shift) >> 1;
  const int64_t position = ((int64_t)x * table->multiplier + half) >> table->shift;
  return position < -0x40000 ? -0x40000 : position > 0x40000 ? 0x40000 : (int32_t)position;
}

/* Interpolates at |position|, which has `bits` bits of fraction, as the result then has. */
static inline int32_t between_knots(const uint16_t *knots, int32_t position, int32_t bits,
                                    int32_t beyond) {
  const int32_t distance = position < 0 ? -position : position, index = distance >> bits;
  if (index >= 255) return beyond;
  const int32_t left = knots[index], right = knots[index + 1];
  return (left << bits) + (distance - (index << bits)) * (right - left);
}

static int16_t sigmoid_q15(const sigmoid_table_t *table, int32_t x) {
  const int32_t position = sigmoid_position(table, x);
  const int32_t upper = between_knots(table->knots, position, 9, 0x1FFFC00);
  return saturate_to_int16(rounding_right_shift(position < 0 ? 0x1FFFFFF - upper : upper, 10));
}

/* 2 * sigmoid(2 * x) - 1. */
static int16_t tanh_q15(const sigmoid_table_t *table, int32_t x) {
  const int32_t position = sigmoid_position(table, x);
  const int32_t upper = between_knots(table->knots, position, 8, 0xFFFF00) - 0x800000;
  return saturate_to_int16(rounding_right_shift(position < 0 ? -1 - upper : upper, 8));
}

static void logistic_int16(const int16_t *x, int16_t *y, int32_t size,
                           const sigmoid_table_t *table) {
  for (int32_t i = 0; i < size; i++) y[i] = sigmoid_q15(table, x[i]);
}

static void tanh_int16(const int16_t *x, int16_t *y, int32_t size, const sigmoid_table_t *table) {
  for (int32_t i = 0; i < size; i++) y[i] = tanh_q15(table, x[i]);
}
