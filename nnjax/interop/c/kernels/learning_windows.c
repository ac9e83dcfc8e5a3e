/* Learning: dense layers, convolutions and pools in float32, with their backward passes. */

#include <stdint.h>

/* How a window slides along one axis. If the axis is time, step i is real when `thresholds[i]` is
 * less than the length, and the padding of a centred window depends on how many are. */
typedef struct {
  const int32_t *thresholds;
  int32_t size, positions, cells, stride, dilation, padding, is_centered;
} sliding_axis;

typedef struct {
  sliding_axis rows, columns;
  int32_t images, channels;
} sliding_window;

/* A window on one example: for its rows and its columns, the real steps and the padding. */
typedef struct {
  const sliding_window *window;
  int32_t steps[2], padding[2], outputs, cells;
} placed_window;

static placed_window place_sliding_window(const sliding_window *w, const int32_t *length) {
  placed_window placed;
  placed.window = w;
  placed.outputs = w->images * w->rows.positions * w->columns.positions;
  placed.cells = w->rows.cells * w->columns.cells;
  for (int i = 0; i < 2; i++) {
    const sliding_axis *axis = i ? &w->columns : &w->rows;
    int32_t steps = axis->size, padding = axis->padding;
    if (length && axis->thresholds) {
      while (steps > 0 && axis->thresholds[steps - 1] >= *length) steps--;
      if (axis->is_centered && steps > 0) {
        const int32_t total = (axis->cells - 1) * axis->dilation - (steps - 1) % axis->stride;
        padding = total > 0 ? total / 2 : 0;
      }
    }
    placed.steps[i] = steps;
    placed.padding[i] = padding;
  }
  return placed;
}

/* The index of the first channel that a cell of an output's window covers, or -1 in the padding. */
static int32_t input_under_cell(const placed_window *placed, int32_t output, int32_t cell) {
  const sliding_axis *rows = &placed->window->rows, *columns = &placed->window->columns;
  const int32_t line = output / columns->positions, image = line / rows->positions;
  const int32_t row = line % rows->positions * rows->stride - placed->padding[0] +
                      cell / columns->cells * rows->dilation;
  const int32_t column = output % columns->positions * columns->stride - placed->padding[1] +
                         cell % columns->cells * columns->dilation;
  if (row < 0 || row >= placed->steps[0] || column < 0 || column >= placed->steps[1]) return -1;
  return ((image * rows->size + row) * columns->size + column) * placed->window->channels;
}

/* The units `first` to `first + count` of a convolution, whose weights are
 * [cell][input of a group][count]. A dense layer has one cell, and a depthwise one has a group for
 * each channel. The input stands for `(value - zero_point) * scale`.
 *
 * Unless `row_starts` is null, there is one group, and the weights are in compressed sparse rows:
 * row r has those from `row_starts[r]` up to `row_starts[r + 1]`, for the units in `indices`. */
typedef struct {
  sliding_window window;
  const int32_t *row_starts;
  const uint8_t *indices;
  int32_t units, first, count, group_inputs, group_units;
  float zero_point, scale;
} filter_bank;

NNJAX_STEP float bank_weight_T(const T *w, int32_t i) { return (float)w[i]; }

NNJAX_STEP float bank_weight_int4(const int8_t *w, int32_t i) {
  return weight_at(NNJAX_INT4, w, i);
}

NNJAX_STEP float bank_weight_float16(const uint16_t *w, int32_t i) {
  return weight_at(NNJAX_FLOAT16, w, i);
}

NNJAX_STEP float bank_weight_bfloat16(const uint16_t *w, int32_t i) {
  return weight_at(NNJAX_BFLOAT16, w, i);
}

/* Where a group ends among the units of a bank. */
static int32_t end_of_filter_group(const filter_bank *p, int32_t group) {
  const int32_t end = (group + 1) * p->group_units - p->first;
  return end < p->count ? end : p->count;
}

/* Add the bank's sums to its units of y. Inputs of zero, which a ReLU makes common, are skipped. */
static void filter_T_with_U(const filter_bank *p, const int32_t *length, const T *x,
                            const U *weights, float *y) {
  const placed_window placed = place_sliding_window(&p->window, length);
  for (int32_t output = 0; output < placed.outputs; output++) {
    float *sums = y + output * p->units + p->first;
    for (int32_t cell = 0; cell < placed.cells; cell++) {
      const int32_t at = input_under_cell(&placed, output, cell);
      if (at < 0) continue;
      for (int32_t start = 0, group = p->first / p->group_units; start < p->count; group++) {
        const int32_t end = end_of_filter_group(p, group);
        for (int32_t i = 0; i < p->group_inputs; i++) {
          const float value =
              ((float)x[at + group * p->group_inputs + i] - p->zero_point) * p->scale;
          const int32_t row = cell * p->group_inputs + i;
          if (value == 0.0f) continue;
          if (p->row_starts) {
            for (int32_t k = p->row_starts[row]; k < p->row_starts[row + 1]; k++) {
              sums[p->indices[k]] += value * bank_weight_U(weights, k);
            }
            continue;
          }
          for (int32_t unit = start; unit < end; unit++) {
            sums[unit] += value * bank_weight_U(weights, row * p->count + unit);
          }
        }
        start = end;
      }
    }
  }
}

/* Add to `dx` the gradient that reaches the input through the bank, given that of the output. */
static void filter_input_gradient_T(const filter_bank *p, const int32_t *length, const float *dy,
                                    const T *weights, float *dx) {
  const placed_window placed = place_sliding_window(&p->window, length);
  for (int32_t output = 0; output < placed.outputs; output++) {
    const float *slopes = dy + output * p->units + p->first;
    for (int32_t cell = 0; cell < placed.cells; cell++) {
      const int32_t at = input_under_cell(&placed, output, cell);
      if (at < 0) continue;
      for (int32_t start = 0, group = p->first / p->group_units; start < p->count; group++) {
        const int32_t end = end_of_filter_group(p, group);
        for (int32_t i = 0; i < p->group_inputs; i++) {
          const int32_t row = cell * p->group_inputs + i;
          float sum = 0.0f;
          if (p->row_starts) {
            for (int32_t k = p->row_starts[row]; k < p->row_starts[row + 1]; k++) {
              sum += slopes[p->indices[k]] * bank_weight_T(weights, k);
            }
          } else {
            for (int32_t unit = start; unit < end; unit++) {
              sum += slopes[unit] * bank_weight_T(weights, row * p->count + unit);
            }
          }
          dx[at + group * p->group_inputs + i] += sum;
        }
        start = end;
      }
    }
  }
}

/* Add to `dw` the gradient of the bank's weights, given the input and the output's gradient. */
static void filter_weight_gradient_T(const filter_bank *p, const int32_t *length, const float *dy,
                                     const T *x, float *dw) {
  const placed_window placed = place_sliding_window(&p->window, length);
  for (int32_t output = 0; output < placed.outputs; output++) {
    const float *slopes = dy + output * p->units + p->first;
    for (int32_t cell = 0; cell < placed.cells; cell++) {
      const int32_t at = input_under_cell(&placed, output, cell);
      if (at < 0) continue;
      for (int32_t start = 0, group = p->first / p->group_units; start < p->count; group++) {
        const int32_t end = end_of_filter_group(p, group);
        for (int32_t i = 0; i < p->group_inputs; i++) {
          const float value =
              ((float)x[at + group * p->group_inputs + i] - p->zero_point) * p->scale;
          float *row = dw + (cell * p->group_inputs + i) * p->count;
          if (value == 0.0f) continue;
          for (int32_t unit = start; unit < end; unit++) row[unit] += value * slopes[unit];
        }
        start = end;
      }
    }
  }
}

/* The maximum of each window. Unless `winners` is null, it gets the first cell that holds that. */
static void max_pool_with_winners_T(const sliding_window *w, const int32_t *length, const float *x,
                                    float *y, T *winners) {
  const placed_window placed = place_sliding_window(w, length);
  for (int32_t output = 0; output < placed.outputs; output++) {
    const int32_t to = output * w->channels;
    int is_first = 1;
    clear_floats(y + to, w->channels);
    for (int32_t c = 0; winners && c < w->channels; c++) winners[to + c] = 0;
    for (int32_t cell = 0; cell < placed.cells; cell++) {
      const int32_t at = input_under_cell(&placed, output, cell);
      if (at < 0) continue;
      for (int32_t c = 0; c < w->channels; c++) {
        if (!is_first && x[at + c] <= y[to + c]) continue;
        y[to + c] = x[at + c];
        if (winners) winners[to + c] = (T)cell;
      }
      is_first = 0;
    }
  }
}

static void max_pool_gradient_T(const sliding_window *w, const int32_t *length, const float *dy,
                                const T *winners, float *dx) {
  const placed_window placed = place_sliding_window(w, length);
  for (int32_t output = 0, i = 0; output < placed.outputs; output++) {
    for (int32_t c = 0; c < w->channels; c++, i++) {
      const int32_t at = input_under_cell(&placed, output, (int32_t)winners[i]);
      if (at >= 0) dx[at + c] += dy[i];
    }
  }
}

/* Add each window's mean to `to`. Transposed, spread `from` over the windows: the gradient. */
static void add_window_means(const sliding_window *w, const int32_t *length, const float *from,
                             float *to, int is_transposed) {
  const placed_window placed = place_sliding_window(w, length);
  for (int32_t output = 0; output < placed.outputs; output++) {
    int32_t count = 0;
    for (int32_t cell = 0; cell < placed.cells; cell++) {
      count += input_under_cell(&placed, output, cell) >= 0;
    }
    for (int32_t cell = 0; cell < placed.cells; cell++) {
      const int32_t at = input_under_cell(&placed, output, cell), own = output * w->channels;
      if (at < 0) continue;
      const int32_t source = is_transposed ? own : at, destination = is_transposed ? at : own;
      const float share = 1.0f / (float)count;
      for (int32_t c = 0; c < w->channels; c++) to[destination + c] += from[source + c] * share;
    }
  }
}
