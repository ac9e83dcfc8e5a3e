/* Max and average pooling. The padding takes no part. */

#include <stdint.h>

/* y = max(x, y), which keeps NaN. */
NNJAX_STEP void keep_greater_float32(const float *x, float *y, int32_t size) {
  for (int32_t i = 0; i < size; i++) {
    if (x[i] > y[i] || x[i] != x[i]) y[i] = x[i];
  }
}

NNJAX_STEP void keep_greater_T(const T *x, T *y, int32_t size) {
  int32_t i = 0;
#if NNJAX_DSP
  for (; sizeof(T) == 1 && i + 4 <= size; i += 4) {
    uint32_t a, b, difference;
    __asm__ volatile(
        "ldr %[a], [%[x], %[i]]\n"
        "ldr %[b], [%[y], %[i]]\n"
        "ssub8 %[difference], %[a], %[b]\n"
        "sel %[a], %[a], %[b]\n"
        "str %[a], [%[y], %[i]]\n"
        : [a] "=&r"(a), [b] "=&r"(b), [difference] "=&r"(difference)
        : [x] "r"(x), [y] "r"(y), [i] "r"(i)
        : "cc", "memory");
  }
#endif
  for (; i < size; i++) {
    if (x[i] > y[i]) y[i] = x[i];
  }
}

static void max_pool_T(const window_t *window, const T *x, T *y, T low, T high, int32_t clamps) {
  const int32_t channels = window->channels, line = window->columns.input * channels;
  window_position_t position = {0, 0, 0, 0};
  for (; position.pixel < window->pixels; next_position(window, &position), y += channels) {
    const window_span_t rows = span_inside(&window->rows, position.row);
    const window_span_t columns = span_inside(&window->columns, position.column);
    const T *corner = x + first_tap(window, &position, rows, columns);
    copy_run_T(corner, y, channels);
    for (int32_t i = 0; i < rows.count; i++) {
      for (int32_t j = !i; j < columns.count; j++) {
        keep_greater_T(corner + i * line + j * channels, y, channels);
      }
    }
    for (int32_t c = 0; clamps && c < channels; c++) {
      y[c] = y[c] < low ? low : y[c] > high ? high : y[c];
    }
  }
}

/* Integers are rounded with ties away from zero. */
NNJAX_STEP T average_of_T(total_of_T total, int32_t count) {
  return (T)((total + (total < 0 ? -(count / 2) : count / 2)) / count);
}

NNJAX_STEP float average_of_float32(float total, int32_t count) { return total / (float)count; }

typedef int32_t total_of_int8;

typedef int32_t total_of_int16;

typedef float total_of_float32;

static void average_pool_T(const window_t *window, const T *x, T *y, T low, T high,
                           int32_t clamps) {
  const int32_t channels = window->channels, line = window->columns.input * channels;
  window_position_t position = {0, 0, 0, 0};
  for (; position.pixel < window->pixels; next_position(window, &position), y += channels) {
    const window_span_t rows = span_inside(&window->rows, position.row);
    const window_span_t columns = span_inside(&window->columns, position.column);
    const T *corner = x + first_tap(window, &position, rows, columns);
    for (int32_t c = 0; c < channels; c++) {
      total_of_T total = 0;
      for (int32_t i = 0; i < rows.count; i++) {
        const T *row = corner + i * line + c;
        for (int32_t j = 0; j < columns.count; j++) total += row[j * channels];
      }
      const T average = average_of_T(total, rows.count * columns.count);
      y[c] = !clamps ? average : average < low ? low : average > high ? high : average;
    }
  }
}
