/* Resizing images, (batch, height, width, channels). */

#include <stdint.h>

/* For each output row or column: the two input cells around it, and the weight of the second. */
typedef struct {
  const int32_t *low, *high;
  const void *weights;
  int32_t length, size;
} taps_t;

/* The four corners come row by row. */
static inline float blend_float32(float a, float b, float c, float d, const taps_t *rows, int32_t i,
                                  const taps_t *columns, int32_t j) {
  const float down = ((const float *)rows->weights)[i];
  const float across = ((const float *)columns->weights)[j];
  const float left = a + down * (c - a), right = b + down * (d - b);
  return left + across * (right - left);
}

/* The weights have 10 bits of fraction. */
static inline int8_t blend_int8(int32_t a, int32_t b, int32_t c, int32_t d, const taps_t *rows,
                                int32_t i, const taps_t *columns, int32_t j) {
  const int32_t down = ((const int32_t *)rows->weights)[i];
  const int32_t across = ((const int32_t *)columns->weights)[j];
  const int32_t left = 1024 * a + down * (c - a), right = 1024 * b + down * (d - b);
  return (int8_t)rounding_divide_by_pot(1024 * left + across * (right - left), 20);
}

static void resize_linear_T(const T *x, T *y, int32_t batch, int32_t channels, const taps_t *rows,
                            const taps_t *columns) {
  const int32_t row_size = columns->length * channels;
  for (; batch > 0; batch--, x += rows->length * row_size) {
    for (int32_t i = 0; i < rows->size; i++) {
      const T *top = x + rows->low[i] * row_size, *bottom = x + rows->high[i] * row_size;
      for (int32_t j = 0; j < columns->size; j++) {
        const int32_t left = columns->low[j] * channels, right = columns->high[j] * channels;
        for (int32_t k = 0; k < channels; k++) {
          *y++ = blend_T(top[left + k], top[right + k], bottom[left + k], bottom[right + k], rows,
                         i, columns, j);
        }
      }
    }
  }
}

/* Each output row and column repeats the input's that `low` lists. */
static void resize_nearest_T(const T *x, T *y, int32_t batch, int32_t channels, const taps_t *rows,
                             const taps_t *columns) {
  for (; batch > 0; batch--, x += rows->length * columns->length * channels) {
    for (int32_t i = 0; i < rows->size; i++) {
      for (int32_t j = 0; j < columns->size; j++) {
        const T *cell = x + (rows->low[i] * columns->length + columns->low[j]) * channels;
        for (int32_t k = 0; k < channels; k++) *y++ = cell[k];
      }
    }
  }
}
