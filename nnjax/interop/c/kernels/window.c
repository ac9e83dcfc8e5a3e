/* Sliding a window over a batch of images, whose channels come last. */

#include <stdint.h>

typedef struct {
  int32_t input, output; /* the lengths of the image and of the result */
  int32_t size, stride, dilation, padding;
} window_axis_t;

typedef struct {
  window_axis_t rows, columns;
  int32_t channels; /* of the input */
  int32_t pixels;   /* of the result, in the whole batch */
} window_t;

/* A pixel of the result: its number, its place in its image, and where that image's input is. */
typedef struct {
  int32_t pixel, row, column, image;
} window_position_t;

/* The taps along one axis that lie inside the image: `count` from tap `first`, which is `at`. */
typedef struct {
  int32_t first, count, at;
} window_span_t;

NNJAX_STEP void next_position(const window_t *window, window_position_t *position) {
  position->pixel++;
  if (++position->column < window->columns.output) return;
  position->column = 0;
  if (++position->row < window->rows.output) return;
  position->row = 0;
  position->image += window->rows.input * window->columns.input * window->channels;
}

NNJAX_STEP window_span_t span_inside(const window_axis_t *axis, int32_t position) {
  window_span_t span = {0, axis->size, position * axis->stride - axis->padding};
  int32_t last = span.at + (axis->size - 1) * axis->dilation;
  for (; last >= axis->input; last -= axis->dilation) span.count--;
  for (; span.at < 0; span.at += axis->dilation) span.first++;
  span.count -= span.first;
  return span;
}

/* Where the first tap that lies inside the image is in the input. */
NNJAX_STEP int32_t first_tap(const window_t *window, const window_position_t *position,
                             window_span_t rows, window_span_t columns) {
  return position->image + (rows.at * window->columns.input + columns.at) * window->channels;
}
