/* Multiplying one pixel of int8 or int16 inputs, as it lies, by int8 or int4 weights.

   The biases make up for the zero point. `depth` is a multiple of 4. */

#include <stdint.h>

NNJAX_STEP int32_t dot_of_four(const int8_t *x, const int8_t *w) {
  return x[0] * w[0] + x[1] * w[1] + x[2] * w[2] + x[3] * w[3];
}

#define NNJAX_NEXT_INPUTS "ldr r12, [%[x]], #4\n" NNJAX_SPLIT_BYTES("lr", "r12")

/* Adds the inputs in lr and r12, times a register of four weights, to a sum. */
#define NNJAX_DOT(sum, weights)                               \
  "sxtb16 r6, " weights "\n smlad " sum ", lr, r6, " sum "\n" \
  "sxtb16 r6, " weights ", ror #8\n smlad " sum ", r12, r6, " sum "\n"

#define NNJAX_DOT_FOUR_UNITS                                                  \
  NNJAX_NEXT_INPUTS                                                           \
  "ldrd r5, r4, [%[w]], #8\n" NNJAX_DOT("%[a]", "r5") NNJAX_DOT("%[b]", "r4") \
  "ldrd r5, r4, [%[w]], #8\n" NNJAX_DOT("%[c]", "r5") NNJAX_DOT("%[d]", "r4")

/* Weights: the rows of four units are interleaved, four weights at a time. The rows of any units
   that are left over follow as they are. */
static void multiply_pixel_by_int8(weight_cursor_t *weights, const void *pixel, int32_t units,
                                   unit_sums_t *sums) {
  const int8_t *w = (const int8_t *)weights->values;
  int32_t *sum = sums->of_int8;
  for (; units >= 4; units -= 4, sum += 4) {
    const int8_t *x = (const int8_t *)pixel;
    int32_t left = weights->depth;
    four_sums_t own = {0, 0, 0, 0};
#if NNJAX_HELIUM
    own = helium_pixel_by_int8(x, w, left >> 4);
    x += left & ~15;
    w += 4 * (left & ~15);
    left &= 15;
#endif
#if NNJAX_DSP
    if (!NNJAX_HELIUM || left) NNJAX_WITH_FOUR_SUMS(own, __asm__(
        "tst %[left], #4\n"
        "bne 2f\n"
        "1:" NNJAX_DOT_FOUR_UNITS "2:" NNJAX_DOT_FOUR_UNITS
        "subs %[left], %[left], #8\n"
        "bgt 1b\n"
        : NNJAX_FOUR_SUMS, [x] "+&r"(x), [w] "+&r"(w), [left] "+&r"(left)
        :
        : "r4", "r5", "r6", "r12", "lr", "cc", "memory"));
#else
    for (; left; left -= 4, x += 4, w += 16) {
      own.a += dot_of_four(x, w);
      own.b += dot_of_four(x, w + 4);
      own.c += dot_of_four(x, w + 8);
      own.d += dot_of_four(x, w + 12);
    }
#endif
    store_four_sums(own, 0, sum);
  }
  for (; units; units--) {
    const int8_t *x = (const int8_t *)pixel;
    int32_t left = weights->depth, own = 0;
#if NNJAX_DSP
    __asm__(
        "1:" NNJAX_NEXT_INPUTS "ldr r5, [%[w]], #4\n" NNJAX_DOT("%[own]", "r5")
        "subs %[left], %[left], #4\n"
        "bgt 1b\n"
        : [own] "+&r"(own), [x] "+&r"(x), [w] "+&r"(w), [left] "+&r"(left)
        :
        : "r5", "r6", "r12", "lr", "cc", "memory");
#else
    for (; left; left -= 4, x += 4, w += 4) own += dot_of_four(x, w);
#endif
    *sum++ = own;
  }
  weights->values = w;
}

#define NNJAX_DOT_NIBBLES(low, high) \
  "ldr r4, [%[w]], #4\n"             \
  "lsl r5, r4, #4\n"                 \
  "and r5, r5, #0xF0F0F0F0\n"        \
  "and r4, r4, #0xF0F0F0F0\n"        \
  NNJAX_DOT(low, "r5") NNJAX_DOT(high, "r4")

/* Weights: interleaved as above, with the first unit in the low nibbles of four bytes and the
   second in their high ones. Units of zeros fill the last four. */
static void multiply_pixel_by_int4(weight_cursor_t *weights, const void *pixel, int32_t units,
                                   unit_sums_t *sums) {
  const int8_t *w = (const int8_t *)weights->values;
  for (int32_t unit = 0; unit < units; unit += 4) {
    const int8_t *x = (const int8_t *)pixel;
    int32_t left = weights->depth;
    four_sums_t own = {0, 0, 0, 0};
#if NNJAX_DSP
    NNJAX_WITH_FOUR_SUMS(own, __asm__(
        "1:" NNJAX_NEXT_INPUTS NNJAX_DOT_NIBBLES("%[a]", "%[b]") NNJAX_DOT_NIBBLES("%[c]", "%[d]")
        "subs %[left], %[left], #4\n"
        "bgt 1b\n"
        : NNJAX_FOUR_SUMS, [x] "+&r"(x), [w] "+&r"(w), [left] "+&r"(left)
        :
        : "r4", "r5", "r6", "r12", "lr", "cc", "memory"));
#else
    for (; left; left -= 4, x += 4, w += 8) {
      for (int32_t k = 0; k < 4; k++) {
        own.a += x[k] * low_nibble(w[k]);
        own.b += x[k] * high_nibble(w[k]);
        own.c += x[k] * low_nibble(w[k + 4]);
        own.d += x[k] * high_nibble(w[k + 4]);
      }
    }
#endif
    store_four_sums(own, 4, sums->of_int8 + unit);
  }
  weights->values = w;
}

#define NNJAX_INDEXED_INPUTS \
  "ldrb r12, [%[index]], #1\n ldr r12, [%[panel], r12, lsl #2]\n" NNJAX_SPLIT_BYTES("lr", "r12")

/* Weights: as for `multiply_tile_by_blocks`, but `counts` has numbers of pairs of blocks. */
static void multiply_pixel_by_blocks(weight_cursor_t *weights, const void *pixel, int32_t units,
                                     unit_sums_t *sums) {
#if NNJAX_HELIUM
  if ((uintptr_t)pixel % 4 == 0) {
    helium_pixel_by_blocks(weights, (const int8_t *)pixel, units, sums->of_int8);
    return;
  }
#endif
  const int8_t *w = (const int8_t *)weights->values;
  const uint8_t *index = weights->indices, *count = weights->counts;
  for (int32_t unit = 0; unit < units; unit++) {
    int32_t own = 0;
    for (int32_t start = 0; start < weights->depth; start += 512) {
      const int8_t *panel = (const int8_t *)pixel + start;
      int32_t left = *count++;
      if (!left) continue;
#if NNJAX_DSP
      __asm__(
          "1: ldrd r8, r9, [%[w]], #8\n"
          NNJAX_INDEXED_INPUTS NNJAX_DOT("%[own]", "r8")
          NNJAX_INDEXED_INPUTS NNJAX_DOT("%[own]", "r9")
          "subs %[left], %[left], #1\n"
          "bne 1b\n"
          : [own] "+&r"(own), [index] "+&r"(index), [w] "+&r"(w), [left] "+&r"(left)
          : [panel] "r"(panel)
          : "r6", "r8", "r9", "r12", "lr", "cc", "memory");
#else
      for (left *= 2; left; left--, w += 4) own += dot_of_four(panel + 4 * *index++, w);
#endif
    }
    sums->of_int8[unit] = own;
  }
  weights->values = w;
  weights->indices = index;
  weights->counts = count;
}

#define NNJAX_INDEXED_INPUT "ldrb lr, [%[index]], #1\n ldrsb lr, [%[panel], lr]\n"

/* Weights: as for `multiply_tile_by_sparse`. */
static void multiply_pixel_by_sparse(weight_cursor_t *weights, const void *pixel, int32_t units,
                                     unit_sums_t *sums) {
#if NNJAX_HELIUM
  helium_pixel_by_sparse(weights, (const int8_t *)pixel, units, sums->of_int8);
#else
  const int8_t *w = (const int8_t *)weights->values;
  const uint8_t *index = weights->indices, *count = weights->counts;
  for (int32_t unit = 0; unit < units; unit++) {
    int32_t own = 0;
    for (int32_t start = 0; start < weights->depth; start += 256) {
      const int8_t *panel = (const int8_t *)pixel + start;
      int32_t left = *count++;
      if (!left) continue;
#if NNJAX_DSP
      __asm__(
          "1: ldr r6, [%[w]], #4\n" NNJAX_SPLIT_BYTES("r12", "r6")
          NNJAX_INDEXED_INPUT "smlabb %[own], lr, r12, %[own]\n"
          NNJAX_INDEXED_INPUT "smlabb %[own], lr, r6, %[own]\n"
          NNJAX_INDEXED_INPUT "smlabt %[own], lr, r12, %[own]\n"
          NNJAX_INDEXED_INPUT "smlabt %[own], lr, r6, %[own]\n"
          "subs %[left], %[left], #1\n"
          "bne 1b\n"
          : [own] "+&r"(own), [index] "+&r"(index), [w] "+&r"(w), [left] "+&r"(left)
          : [panel] "r"(panel)
          : "r6", "r12", "lr", "cc", "memory");
#else
      for (; left; left--, w += 4, index += 4) {
        own += panel[index[0]] * w[0] + panel[index[1]] * w[1];
        own += panel[index[2]] * w[2] + panel[index[3]] * w[3];
      }
#endif
    }
    sums->of_int8[unit] = own;
  }
  weights->values = w;
  weights->indices = index;
  weights->counts = count;
#endif
}

#define NNJAX_DOT_INT16                                 \
  "ldr r6, [%[w]], #4\n" NNJAX_SPLIT_BYTES("r12", "r6") \
  "ldr lr, [%[x]], #4\n"                                \
  "smlald %Q[own], %R[own], lr, r12\n"                  \
  "ldr lr, [%[x]], #4\n"                                \
  "smlald %Q[own], %R[own], lr, r6\n"

/* Weights: a row for each unit, with the middle two of each four swapped. */
static void multiply_int16_by_int8(weight_cursor_t *weights, const void *pixel, int32_t units,
                                   unit_sums_t *sums) {
  const int8_t *w = (const int8_t *)weights->values;
  for (int32_t unit = 0; unit < units; unit++) {
    const int16_t *x = (const int16_t *)pixel;
    int32_t left = weights->depth;
    int64_t own = 0;
#if NNJAX_DSP
    __asm__(
        "tst %[left], #4\n"
        "bne 2f\n"
        "1:" NNJAX_DOT_INT16 "2:" NNJAX_DOT_INT16
        "subs %[left], %[left], #8\n"
        "bgt 1b\n"
        : [own] "+&r"(own), [x] "+&r"(x), [w] "+&r"(w), [left] "+&r"(left)
        :
        : "r6", "r12", "lr", "cc", "memory");
#else
    for (; left; left -= 4, x += 4, w += 4) {
      own += x[0] * w[0] + x[1] * w[2] + x[2] * w[1] + x[3] * w[3];
    }
#endif
    sums->of_int16[unit] = own;
  }
  weights->values = w;
}

/* Weights: as for `multiply_tile_by_sparse`. The inputs are int16 or float32. */
static void multiply_T_by_sparse(weight_cursor_t *weights, const void *pixel, int32_t units,
                                 unit_sums_t *sums) {
  const weight_for_T *w = (const weight_for_T *)weights->values;
  const uint8_t *index = weights->indices;
  for (int32_t unit = 0; unit < units; unit++) {
    sum_for_T own = 0;
    for (int32_t start = 0; start < weights->depth; start += 256) {
      const T *panel = (const T *)pixel + start;
      for (int32_t left = *weights->counts++; left; left--, w += 4, index += 4) {
        own += panel[index[0]] * w[0] + panel[index[1]] * w[1] + panel[index[2]] * w[2] +
               panel[index[3]] * w[3];
      }
    }
    sums->of_T[unit] = own;
  }
  weights->values = w;
  weights->indices = index;
}
