/* Depthwise convolutions, a pixel at a time, so that the output can follow the input closely. */

#include <stdint.h>

/* The taps of a window that lie inside the image, as pairs of offsets into inputs and weights. */
typedef struct {
  const int32_t *first, *end;
  int32_t in_threes; /* whether their number is known to be a multiple of 3 */
} tap_list_t;

typedef struct {
  window_t window;
  int32_t whole_columns; /* how many windows of a row touch no padding at its ends */
  int32_t multiplier; /* units for each channel */
  int32_t zero_point;
  const void *weights; /* for each tap, those of all units */
  finish_function_t finish;
  const void *finish_parameters;
} depthwise_t;

NNJAX_STEP int32_t tap_product_int8(int8_t x, int32_t zero_point, int8_t weight) {
  return (x - zero_point) * weight;
}

NNJAX_STEP int32_t tap_product_int16(int16_t x, int32_t zero_point, int8_t weight) {
  (void)zero_point; /* which is 0 */
  return x * weight;
}

NNJAX_STEP float tap_product_float32(float x, int32_t zero_point, float weight) {
  (void)zero_point;
  return x * weight;
}

/* The sums of four channels that have one unit each. There is at least one tap. */
NNJAX_STEP void sum_four_channels_T(tap_list_t taps, const T *x, const weight_for_T *w,
                                    int32_t zero_point, sum_for_T *sums) {
  sum_for_T a = 0, b = 0, c = 0, d = 0;
  for (const int32_t *tap = taps.first; tap != taps.end; tap += 2) {
    const T *inputs = x + tap[0];
    const weight_for_T *weights = w + tap[1];
    a += tap_product_T(inputs[0], zero_point, weights[0]);
    b += tap_product_T(inputs[1], zero_point, weights[1]);
    c += tap_product_T(inputs[2], zero_point, weights[2]);
    d += tap_product_T(inputs[3], zero_point, weights[3]);
  }
  sums[0] = a;
  sums[1] = b;
  sums[2] = c;
  sums[3] = d;
}

#define NNJAX_ADD_TAP                     \
  "ldrd r12, r5, [%[tap]], #8\n"          \
  "ldr r12, [%[x], r12]\n"                \
  "ldr r5, [%[w], r5]\n"                  \
  "sxtab16 lr, %[offset], r12\n"          \
  "sxtab16 r12, %[offset], r12, ror #8\n" \
  NNJAX_SPLIT_BYTES("r6", "r5")           \
  "smlabb %[a], lr, r6, %[a]\n"           \
  "smlabb %[b], r12, r5, %[b]\n"          \
  "smlatt %[c], lr, r6, %[c]\n"           \
  "smlatt %[d], r12, r5, %[d]\n"

#define NNJAX_SUM_TAPS(steps)                                                  \
  NNJAX_WITH_FOUR_SUMS(own, __asm__("1:" steps "cmp %[tap], %[end]\n bne 1b\n" \
      : NNJAX_FOUR_SUMS, [tap] "+&r"(tap)                                      \
      : [end] "r"(taps.end), [x] "r"(x), [w] "r"(w), [offset] "r"(offset)      \
      : "r5", "r6", "r12", "lr", "cc", "memory"))

#define NNJAX_THUMB_1_CHANNEL(k, sum)                         \
  "ldrb r2, [r0, #" k "]\n sxtb r2, r2\n add r2, %[offset]\n" \
  "ldrb r3, [r1, #" k "]\n sxtb r3, r3\n muls r2, r3\n add " sum ", r2\n"

NNJAX_STEP void sum_four_channels_int8(tap_list_t taps, const int8_t *x, const int8_t *w,
                                       int32_t zero_point, int32_t *sums) {
  const int32_t *tap = taps.first;
  four_sums_t own = {0, 0, 0, 0};
#if NNJAX_DSP
  const uint32_t offset = (uint16_t)-zero_point * (uint32_t)0x10001;
  if (taps.in_threes) {
    NNJAX_SUM_TAPS(NNJAX_ADD_TAP NNJAX_ADD_TAP NNJAX_ADD_TAP);
  } else {
    NNJAX_SUM_TAPS(NNJAX_ADD_TAP);
  }
#elif NNJAX_THUMB_1
  register int32_t offset __asm__("r12") = -zero_point;
  register const int32_t *end __asm__("lr") = taps.end;
  NNJAX_WITH_FOUR_SUMS(own, __asm__(
      ".syntax unified\n"
      "1: ldm %[tap]!, {r0, r1}\n"
      "adds r0, %[x]\n"
      "adds r1, %[w]\n"
      NNJAX_THUMB_1_CHANNEL("0", "%[a]") NNJAX_THUMB_1_CHANNEL("1", "%[b]")
      NNJAX_THUMB_1_CHANNEL("2", "%[c]") NNJAX_THUMB_1_CHANNEL("3", "%[d]")
      "cmp %[tap], %[end]\n"
      "bne 1b\n"
      : NNJAX_FOUR_SUMS, [tap] "+&l"(tap)
      : [end] "r"(end), [x] "l"(x), [w] "l"(w), [offset] "r"(offset)
      : "r0", "r1", "r2", "r3", "cc", "memory"));
#else
  for (; tap != taps.end; tap += 2) {
    const int8_t *inputs = x + tap[0], *weights = w + tap[1];
    own.a += tap_product_int8(inputs[0], zero_point, weights[0]);
    own.b += tap_product_int8(inputs[1], zero_point, weights[1]);
    own.c += tap_product_int8(inputs[2], zero_point, weights[2]);
    own.d += tap_product_int8(inputs[3], zero_point, weights[3]);
  }
#endif
  store_four_sums(own, 0, sums);
}

/* The sums of `units` units from `unit` on. */
static void sum_taps_T(const depthwise_t *layer, tap_list_t taps, const T *x, int32_t unit,
                       int32_t units, sum_for_T *sums) {
  const weight_for_T *w = (const weight_for_T *)layer->weights;
  const int32_t multiplier = layer->multiplier, zero_point = layer->zero_point, end = unit + units;
  if (multiplier == 1 && taps.first != taps.end) {
#if NNJAX_HELIUM
    for (; sizeof(T) == 1 && unit + 8 <= end; unit += 8, sums += 8) {
      const int32_t count = (int32_t)(taps.end - taps.first) / 2;
      helium_eight_channels(taps.first, count, x + unit, w + unit, zero_point, sums);
    }
#endif
    for (; unit + 4 <= end; unit += 4, sums += 4) {
      sum_four_channels_T(taps, x + unit, w + unit, zero_point, sums);
    }
  }
  for (; unit < end; unit++) {
    const T *channel = x + (multiplier == 1 ? unit : unit / multiplier);
    sum_for_T own = 0;
    for (const int32_t *tap = taps.first; tap != taps.end; tap += 2) {
      own += tap_product_T(channel[tap[0]], zero_point, w[tap[1] + unit]);
    }
    *sums++ = own;
  }
}

static tap_list_t list_taps(const depthwise_t *layer, window_span_t rows, window_span_t columns,
                            int32_t *offsets) {
  const window_t *window = &layer->window;
  const int32_t step = window->columns.dilation * window->channels;
  const int32_t row_step = window->rows.dilation * window->columns.input * window->channels;
  const int32_t units = window->channels * layer->multiplier;
  int32_t *next = offsets;
  for (int32_t i = 0; i < rows.count; i++) {
    for (int32_t j = 0; j < columns.count; j++) {
      *next++ = i * row_step + j * step;
      *next++ = ((rows.first + i) * window->columns.size + columns.first + j) * units;
    }
  }
  const tap_list_t taps = {offsets, next, rows.count == 3 || columns.count == 3};
  return taps;
}

/* Computes some pixels of a row whose windows have the same taps inside the image. */
static void convolve_run_T(const depthwise_t *layer, tap_list_t taps, const T *x, int32_t pixels,
                           T *y) {
  const int32_t width = layer->window.channels * layer->multiplier;
  const int32_t step = layer->window.columns.stride * layer->window.channels;
  const int32_t most = (int32_t)(sizeof(T) == 1 ? 64 : 32);
  unit_sums_t sums;
  for (int32_t pixel = 0; pixel < pixels; pixel++, y += width) {
    for (int32_t unit = 0; unit < width; unit += most) {
      const int32_t units = width - unit < most ? width - unit : most;
      sum_taps_T(layer, taps, x + pixel * step, unit, units, sums.of_T);
      layer->finish(layer->finish_parameters, unit, units, 1, &sums, y + unit);
    }
  }
}

/* `offsets` has room for two numbers a tap. */
static void convolve_depthwise_T(const depthwise_t *layer, const T *x, T *y, int32_t *offsets) {
  const window_t *window = &layer->window;
  const int32_t width = window->channels * layer->multiplier;
  window_position_t position = {0, 0, 0, 0};
  for (; position.pixel < window->pixels; next_position(window, &position)) {
    const window_span_t rows = span_inside(&window->rows, position.row);
    const window_span_t columns = span_inside(&window->columns, position.column);
    const tap_list_t taps = list_taps(layer, rows, columns, offsets);
    const int32_t has_taps = taps.first != taps.end;
    const int32_t is_whole = has_taps && columns.count == window->columns.size;
    const int32_t pixels = is_whole ? layer->whole_columns : 1;
    const T *inputs = has_taps ? x + first_tap(window, &position, rows, columns) : x;
    convolve_run_T(layer, taps, inputs, pixels, y + position.pixel * width);
    position.pixel += pixels - 1;
    position.column += pixels - 1;
  }
}
