/* Dense layers and convolutions. A dense layer is a convolution with a window of one pixel.

   The result is computed a tile at a time: one pixel, or four that share each load of a weight.
   Each pixel's patch, the inputs under its window, is gathered and arranged for the inner loop.
   Then up to 16 units at a time are multiplied into sums, which are finished into outputs. The
   export chooses the function for each of these stages. */

#include <stdint.h>

/* The weights of the next unit. Each `multiply` function describes their layout, and moves on. */
typedef struct {
  const void *values;
  const uint8_t *indices, *counts; /* of sparse weights */
  int32_t depth;                   /* the length of a patch, with its padding */
} weight_cursor_t;

/* Room for the sums of 16 units in four pixels, or of 32 units in one. */
typedef union {
  int32_t of_int8[64];
  int64_t of_int16[32];
  float of_float32[32];
} unit_sums_t;

typedef void (*arrange_function_t)(const void *patch, int32_t depth, int32_t slot, void *tile);

typedef void (*multiply_function_t)(weight_cursor_t *weights, const void *tile, int32_t units,
                                    unit_sums_t *sums);

/* Writes units from `unit` on. `y` is where the first of them goes in the first pixel. */
typedef void (*finish_function_t)(const void *parameters, int32_t unit, int32_t units,
                                  int32_t pixels, const unit_sums_t *sums, void *y);

typedef struct {
  window_t window;
  int32_t groups, group_channels, group_units;
  int32_t zero_point;   /* which fills the padding */
  int32_t is_pointwise; /* whether each patch is a pixel of the input, as it lies */
  int32_t tile_pixels;
  int32_t patch_start, patch_step, selection_start; /* places in the scratch memory */
  /* If whole blocks of 16 units are pruned: for each block, a count and the inputs it keeps. */
  const uint16_t *selections;
  weight_cursor_t weights;
  arrange_function_t arrange; /* null for a tile of one pixel, which is its patch */
  multiply_function_t multiply;
  finish_function_t finish;
  const void *finish_parameters;
} convolution_t;

NNJAX_STEP void copy_run_T(const T *x, T *y, int32_t size) {
#if NNJAX_HELIUM
  helium_copy(x, y, size * (int32_t)sizeof(T));
  size = 0;
#elif NNJAX_DSP
  const int32_t step = (int32_t)(4 / sizeof(T));
  for (; size >= 4 * step; size -= 4 * step, x += 4 * step, y += 4 * step) {
    uint32_t a, b;
    __asm__ volatile(
        "ldr %[a], [%[x]]\n"
        "ldr %[b], [%[x], #4]\n"
        "str %[a], [%[y]]\n"
        "str %[b], [%[y], #4]\n"
        "ldr %[a], [%[x], #8]\n"
        "ldr %[b], [%[x], #12]\n"
        "str %[a], [%[y], #8]\n"
        "str %[b], [%[y], #12]\n"
        : [a] "=&r"(a), [b] "=&r"(b)
        : [x] "r"(x), [y] "r"(y)
        : "memory");
  }
  for (; size >= step; size -= step, x += step, y += step) __builtin_memcpy(y, x, 4);
#endif
  for (int32_t i = 0; i < size; i++) y[i] = x[i];
}

/* A group's inputs under the window: in x if they lie there in one run, or else in `patch`. */
static const T *gather_patch_T(const convolution_t *layer, const T *x,
                               const window_position_t *position, int32_t group, T *patch) {
  const window_t *window = &layer->window;
  const window_span_t rows = span_inside(&window->rows, position->row);
  const window_span_t columns = span_inside(&window->columns, position->column);
  const int32_t width = layer->group_channels, line = window->columns.size * width;
  const int32_t step = window->columns.dilation * window->channels;
  const int32_t row_step = window->rows.dilation * window->columns.input * window->channels;
  int32_t from = first_tap(window, position, rows, columns) + group * width;
  int32_t to = rows.first * line + columns.first * width;
  if (rows.count < window->rows.size || columns.count < window->columns.size) {
    fill_T(patch, window->rows.size * line, (T)layer->zero_point);
    if (columns.count <= 0) return patch;
  } else if (step == width && line == layer->weights.depth && rows.count == 1) {
    return x + from;
  }
  const int32_t runs = step == width ? 1 : columns.count;
  const int32_t run = step == width ? columns.count * width : width;
  for (int32_t i = rows.count; i > 0; i--, from += row_step, to += line) {
    for (int32_t j = 0; j < runs; j++) copy_run_T(x + from + j * step, patch + to + j * width, run);
  }
  return patch;
}

/* Makes a tile of only the inputs that a block of units keeps. */
static const T *select_inputs_T(const convolution_t *layer, const T *const *patches,
                                int32_t pixels, const uint16_t *kept, int32_t count, T *scratch) {
  T *selection = scratch + layer->selection_start;
  for (int32_t slot = 0; slot < pixels; slot++) {
    const T *patch = patches[slot];
    int32_t k = 0;
#if NNJAX_HELIUM
    if (sizeof(T) == 1) {
      helium_select_bytes(patch, kept, count, selection);
      k = count;
    }
#endif
    for (; k < count; k += 4) {
      selection[k] = patch[kept[k]];
      selection[k + 1] = patch[kept[k + 1]];
      selection[k + 2] = patch[kept[k + 2]];
      selection[k + 3] = patch[kept[k + 3]];
    }
    if (!layer->arrange) return selection;
    layer->arrange(selection, count, slot, scratch);
  }
  return scratch;
}

/* Computes the tile at `position` into y, and moves past it. Returns its number of pixels.
   A pointwise layer counts only the pixels of `position`, and not its rows and columns. */
static int32_t convolve_tile_T(const convolution_t *layer, const T *x,
                               window_position_t *position, T *y, T *scratch) {
  const int32_t left = layer->window.pixels - position->pixel;
  const int32_t pixels = left < layer->tile_pixels ? left : layer->tile_pixels;
  const window_position_t start = *position;
  const uint16_t *selection = layer->selections;
  weight_cursor_t weights = layer->weights;
  const T *patches[4] = {x, x, x, x};
  unit_sums_t sums;
  for (int32_t group = 0, unit = 0; group < layer->groups; group++) {
    *position = start;
    for (int32_t slot = 0; slot < pixels; slot++) {
      if (layer->is_pointwise) {
        patches[slot] = x + position->pixel++ * layer->window.channels;
      } else {
        T *patch = scratch + layer->patch_start + slot * layer->patch_step;
        patches[slot] = gather_patch_T(layer, x, position, group, patch);
        next_position(&layer->window, position);
      }
      if (layer->arrange && !selection) layer->arrange(patches[slot], weights.depth, slot, scratch);
    }
    const T *tile = layer->arrange ? scratch : patches[0];
    for (const int32_t end = unit + layer->group_units; unit < end;) {
      const int32_t units = end - unit < 16 ? end - unit : 16;
      if (selection) {
        weights.depth = *selection++;
        tile = select_inputs_T(layer, patches, pixels, selection, weights.depth, scratch);
        selection += weights.depth;
      }
      layer->multiply(&weights, tile, units, &sums);
      layer->finish(layer->finish_parameters, unit, units, pixels, &sums, y + unit);
      unit += units;
    }
  }
  return pixels;
}

static void convolve_T(const convolution_t *layer, const T *x, T *y, T *scratch) {
  const int32_t units = layer->groups * layer->group_units;
  window_position_t position = {0, 0, 0, 0};
  while (position.pixel < layer->window.pixels) {
    convolve_tile_T(layer, x, &position, y + position.pixel * units, scratch);
  }
}

/* y = convolution(x) + residual. `tile` holds the convolution's own result for one tile. */
static void convolve_and_add_T(const convolution_t *layer, const T *x, T *y, T *scratch,
                               const residual_add_t *add, const T *residual, T *tile) {
  const int32_t units = layer->groups * layer->group_units;
  window_position_t position = {0, 0, 0, 0};
  while (position.pixel < layer->window.pixels) {
    const int32_t start = position.pixel * units;
    const int32_t pixels = convolve_tile_T(layer, x, &position, tile, scratch);
    add_residual_T(add, tile, residual + start, y + start, pixels * units);
  }
}

/* Where the blocks of a transposed convolution go. `top` rows and `left` columns are cut off. */
typedef struct {
  int32_t block_rows, block_columns, top, left, rows, columns, units;
} block_scatter_t;

/* A transposed convolution is a plain one whose units are a block of stride by stride pixels. */
static void convolve_transposed_T(const convolution_t *layer, const T *x, T *y, T *scratch,
                                  const block_scatter_t *scatter, T *tile) {
  window_position_t position = {0, 0, 0, 0}, block = position;
  while (position.pixel < layer->window.pixels) {
    const T *values = tile;
    convolve_tile_T(layer, x, &position, tile, scratch);
    while (block.pixel < position.pixel) {
      const int32_t top = block.row * scatter->block_rows - scatter->top;
      const int32_t left = block.column * scatter->block_columns - scatter->left;
      for (int32_t i = top; i < top + scatter->block_rows; i++) {
        for (int32_t j = left; j < left + scatter->block_columns; j++, values += scatter->units) {
          if (i < 0 || i >= scatter->rows || j < 0 || j >= scatter->columns) continue;
          copy_run_T(values, y + (i * scatter->columns + j) * scatter->units, scatter->units);
        }
      }
      next_position(&layer->window, &block);
      if (!block.row && !block.column) y += scatter->rows * scatter->columns * scatter->units;
    }
  }
}
