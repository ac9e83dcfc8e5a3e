/* TFLite's integer LSTM: int8 inputs, weights and h, and int16 gates and c. */

#include <stdint.h>

/* Weights are (units, width) and (units, units). Both scalings lead to Q3.12. */
typedef struct {
  const int8_t *weight, *recurrent_weight;
  const int32_t *bias;
  scaling_t scaling, recurrent_scaling;
} lstm_gate_t;

/* c has `15 + cell_exponent` integer bits. */
typedef struct {
  int32_t batch, steps, width, units, zero_point, cell_exponent, cell_low, cell_high;
  lstm_gate_t input, forget, candidate, output;
  sigmoid_table_t of_gates, of_cell;
  output_stage_t h;
} lstm_params_t;

static int32_t lstm_product(const int8_t *x, int32_t zero_point, const int8_t *weight, int32_t size,
                            int32_t bias, scaling_t scaling) {
  uint32_t sum = (uint32_t)bias;
  for (int32_t i = 0; i < size; i++) sum += (uint32_t)((x[i] - zero_point) * weight[i]);
  return saturate_to_int16(scaled((int32_t)sum, scaling));
}

/* The input of a gate's activation. h is null at the first step. */
static int32_t lstm_gate(const lstm_params_t *p, const lstm_gate_t *gate, const int8_t *x,
                         const int8_t *h, int32_t unit) {
  const int8_t *weight = gate->weight + unit * p->width;
  int32_t sum = lstm_product(x, p->zero_point, weight, p->width, gate->bias[unit], gate->scaling);
  weight = gate->recurrent_weight + unit * p->units;
  if (h) sum += lstm_product(h, p->h.zero_point, weight, p->units, 0, gate->recurrent_scaling);
  return saturate_to_int16(sum);
}

static inline int32_t lstm_shift(int32_t x, int32_t bits) {
  return saturate_to_int16(multiply_by_quantized_multiplier(x, 0x40000000, 1 - bits));
}

/* Gives h at every step. c is scratch for one row of units. */
static void lstm_int8(const lstm_params_t *p, const int8_t *x, int8_t *y, int16_t *c) {
  for (int32_t row = 0; row < p->batch; row++) {
    const int8_t *h = 0;
    for (int32_t t = 0; t < p->steps; t++, x += p->width, h = y, y += p->units) {
      for (int32_t unit = 0; unit < p->units; unit++) {
        const int32_t i = sigmoid_q15(&p->of_gates, lstm_gate(p, &p->input, x, h, unit));
        const int32_t f = sigmoid_q15(&p->of_gates, lstm_gate(p, &p->forget, x, h, unit));
        const int32_t g = tanh_q15(&p->of_gates, lstm_gate(p, &p->candidate, x, h, unit));
        const int32_t o = sigmoid_q15(&p->of_gates, lstm_gate(p, &p->output, x, h, unit));
        const int32_t kept = h ? lstm_shift(f * c[unit], 15) : 0;
        const int32_t added = lstm_shift(i * g, 30 + p->cell_exponent);
        c[unit] = (int16_t)clamp(kept + added, p->cell_low, p->cell_high);
        y[unit] = (int8_t)to_output(o * tanh_q15(&p->of_cell, c[unit]), &p->h);
      }
    }
  }
}
