/* Multiplying four pixels of int8 inputs by int8 or int4 weights, one unit at a time.

   A tile holds each input plus 128, since the Cortex-M0 loads unsigned bytes fastest. The biases
   make up for that and for the zero point. The sums of a unit's four pixels lie together. */

#include <stdint.h>

/* Lays a tile out in blocks: four inputs of the first pixel, the same four of the second, and so
   on. The DSP loops have them as int16, in the order that NNJAX_SPLIT_BYTES gives. */
static void arrange_in_blocks(const void *patch, int32_t depth, int32_t slot, void *tile) {
#if NNJAX_HELIUM
  helium_arrange_in_blocks(patch, depth, (uint8_t *)tile + 4 * slot);
#elif NNJAX_DSP
  uint8_t *block = (uint8_t *)tile + 8 * slot;
  uint32_t even, odd;
  __asm__ volatile(
      "1: ldr %[odd], [%[patch]], #4\n"
      "sxtab16 %[even], %[offset], %[odd]\n"
      "sxtab16 %[odd], %[offset], %[odd], ror #8\n"
      "strd %[even], %[odd], [%[block]], #32\n"
      "subs %[depth], %[depth], #4\n"
      "bgt 1b\n"
      : [even] "=&r"(even), [odd] "=&r"(odd), [patch] "+&r"(patch), [block] "+&r"(block),
        [depth] "+&r"(depth)
      : [offset] "r"(0x00800080)
      : "cc", "memory");
#else
  const int8_t *x = (const int8_t *)patch;
  uint8_t *block = (uint8_t *)tile + 4 * slot;
  for (int32_t k = 0; k < depth; k += 4) {
    block[4 * k] = (uint8_t)(x[k] + 128);
    block[4 * k + 1] = (uint8_t)(x[k + 1] + 128);
    block[4 * k + 2] = (uint8_t)(x[k + 2] + 128);
    block[4 * k + 3] = (uint8_t)(x[k + 3] + 128);
  }
#endif
}

/* Lays a tile out for sparse weights: each input of all four pixels together. */
static void arrange_by_input(const void *patch, int32_t depth, int32_t slot, void *tile) {
  const int8_t *x = (const int8_t *)patch;
  uint8_t *inputs = (uint8_t *)tile + slot;
#if NNJAX_HELIUM
  helium_arrange_by_input(x, depth, inputs);
#else
  for (int32_t k = 0; k < depth; k += 4) {
    inputs[4 * k] = (uint8_t)(x[k] + 128);
    inputs[4 * k + 4] = (uint8_t)(x[k + 1] + 128);
    inputs[4 * k + 8] = (uint8_t)(x[k + 2] + 128);
    inputs[4 * k + 12] = (uint8_t)(x[k + 3] + 128);
  }
#endif
}

/* Adds one weight times four inputs that lie `step` apart. */
NNJAX_STEP void add_weighted(four_sums_t *sums, const uint8_t *x, int32_t step, int32_t weight) {
  sums->a += x[0] * weight;
  sums->b += x[step] * weight;
  sums->c += x[2 * step] * weight;
  sums->d += x[3 * step] * weight;
}

/* The two int4 values of a byte, each times 16. */
NNJAX_STEP int32_t low_nibble(int8_t byte) { return (int8_t)((uint8_t)byte << 4); }

NNJAX_STEP int32_t high_nibble(int8_t byte) { return byte & ~15; }

/* Multiplies the next block of the tile by the four weights in lr. */
#define NNJAX_MULTIPLY_BLOCK     \
  NNJAX_SPLIT_BYTES("r12", "lr") \
  "ldm %[x]!, {r3-r6}\n"         \
  "smlad %[a], r3, r12, %[a]\n"  \
  "smlad %[a], r4, lr, %[a]\n"   \
  "smlad %[b], r5, r12, %[b]\n"  \
  "smlad %[b], r6, lr, %[b]\n"   \
  "ldm %[x]!, {r3-r6}\n"         \
  "smlad %[c], r3, r12, %[c]\n"  \
  "smlad %[c], r4, lr, %[c]\n"   \
  "smlad %[d], r5, r12, %[d]\n"  \
  "smlad %[d], r6, lr, %[d]\n"

/* Multiplies input k of the tile's block by weight k, with the sums in high registers. */
#define NNJAX_THUMB_1_INPUT(k)                                 \
  "ldrb r3, [%[w], #" k "]\n sxtb r3, r3\n"                    \
  "ldrb r2, [%[x], #" k "]\n muls r2, r3\n add %[a], r2\n"     \
  "ldrb r2, [%[x], #" k " + 4]\n muls r2, r3\n add %[b], r2\n" \
  "ldrb r2, [%[x], #" k " + 8]\n muls r2, r3\n add %[c], r2\n" \
  "ldrb r2, [%[x], #" k " + 12]\n muls r2, r3\n add %[d], r2\n"

/* Weights: a row of `depth`, a multiple of 4, for each unit. */
static void multiply_tile_by_int8(weight_cursor_t *weights, const void *tile, int32_t units,
                                  unit_sums_t *sums) {
  const int8_t *w = (const int8_t *)weights->values;
  const int32_t depth = weights->depth;
  for (int32_t *sum = sums->of_int8, *end = sum + 4 * units; sum != end; sum += 4) {
    const uint8_t *x = (const uint8_t *)tile;
    four_sums_t own = {0, 0, 0, 0};
#if NNJAX_HELIUM
    own = helium_tile_by_int8(x, w, depth);
    w += depth;
#elif NNJAX_DSP
    int32_t left = depth;
    NNJAX_WITH_FOUR_SUMS(own, __asm__(
        "tst %[left], #4\n"
        "bne 2f\n"
        "1: ldr lr, [%[w]], #4\n" NNJAX_MULTIPLY_BLOCK
        "2: ldr lr, [%[w]], #4\n" NNJAX_MULTIPLY_BLOCK
        "subs %[left], %[left], #8\n"
        "bgt 1b\n"
        : NNJAX_FOUR_SUMS, [x] "+&r"(x), [w] "+&r"(w),
          [left] "+&r"(left)
        :
        : "r3", "r4", "r5", "r6", "r12", "lr", "cc", "memory"));
#elif NNJAX_THUMB_1
    NNJAX_WITH_FOUR_SUMS(own, __asm__(
        ".syntax unified\n 1:"
        NNJAX_THUMB_1_INPUT("0") NNJAX_THUMB_1_INPUT("1")
        NNJAX_THUMB_1_INPUT("2") NNJAX_THUMB_1_INPUT("3")
        "adds %[x], #16\n"
        "adds %[w], #4\n"
        "cmp %[w], %[stop]\n"
        "bne 1b\n"
        : NNJAX_FOUR_SUMS, [x] "+&l"(x), [w] "+&l"(w)
        : [stop] "l"(w + depth)
        : "r2", "r3", "cc", "memory"));
#else
    for (const int8_t *stop = w + depth; w != stop; w += 4, x += 16) {
      add_weighted(&own, x, 4, w[0]);
      add_weighted(&own, x + 1, 4, w[1]);
      add_weighted(&own, x + 2, 4, w[2]);
      add_weighted(&own, x + 3, 4, w[3]);
    }
#endif
    store_four_sums(own, 0, sum);
  }
  weights->values = w;
}

/* Weights: rows as above, in which four bytes hold a block in their low nibbles and the next
   block in their high ones. `depth` is a multiple of 8. */
static void multiply_tile_by_int4(weight_cursor_t *weights, const void *tile, int32_t units,
                                  unit_sums_t *sums) {
  const int8_t *w = (const int8_t *)weights->values;
  const int32_t depth = weights->depth;
  for (int32_t *sum = sums->of_int8, *end = sum + 4 * units; sum != end; sum += 4) {
    const uint8_t *x = (const uint8_t *)tile;
    four_sums_t own = {0, 0, 0, 0};
#if NNJAX_HELIUM
    own = helium_tile_by_int4(x, w, depth);
    w += depth / 2;
#elif NNJAX_DSP
    int32_t left = depth;
    NNJAX_WITH_FOUR_SUMS(own, __asm__(
        "1: ldr lr, [%[w]]\n"
        "lsl lr, lr, #4\n and lr, lr, #0xF0F0F0F0\n" NNJAX_MULTIPLY_BLOCK
        "ldr lr, [%[w]], #4\n and lr, lr, #0xF0F0F0F0\n" NNJAX_MULTIPLY_BLOCK
        "subs %[left], %[left], #8\n"
        "bgt 1b\n"
        : NNJAX_FOUR_SUMS, [x] "+&r"(x), [w] "+&r"(w),
          [left] "+&r"(left)
        :
        : "r3", "r4", "r5", "r6", "r12", "lr", "cc", "memory"));
#else
    for (const int8_t *stop = w + depth / 2; w != stop; w += 4, x += 32) {
      for (int32_t k = 0; k < 4; k++) {
        add_weighted(&own, x + k, 4, low_nibble(w[k]));
        add_weighted(&own, x + k + 16, 4, high_nibble(w[k]));
      }
    }
#endif
    store_four_sums(own, 4, sum);
  }
  weights->values = w;
}

/* Weights: the blocks of four that are not zero. A row is cut into panels of 512 inputs. `counts`
   has each panel's number of blocks, and `indices` each block's place in its panel. */
static void multiply_tile_by_blocks(weight_cursor_t *weights, const void *tile, int32_t units,
                                    unit_sums_t *sums) {
  const int8_t *w = (const int8_t *)weights->values;
  const uint8_t *index = weights->indices;
  for (int32_t *sum = sums->of_int8, *end = sum + 4 * units; sum != end; sum += 4) {
    four_sums_t own = {0, 0, 0, 0};
    for (int32_t start = 0; start < weights->depth; start += 512) {
      const uint8_t *panel = (const uint8_t *)tile + (NNJAX_DSP && !NNJAX_HELIUM ? 8 : 4) * start;
      int32_t left = *weights->counts++;
      if (!left) continue;
#if NNJAX_HELIUM
      own = helium_tile_by_blocks(own, panel, index, w, left);
      index += left;
      w += 4 * left;
#elif NNJAX_DSP
      NNJAX_WITH_FOUR_SUMS(own, __asm__(
          "1: ldrb lr, [%[index]], #1\n"
          "add lr, %[panel], lr, lsl #5\n"
          "ldr r4, [%[w]], #4\n" NNJAX_SPLIT_BYTES("r5", "r4")
          "ldrd r12, r6, [lr]\n"
          "smlad %[a], r12, r5, %[a]\n"
          "smlad %[a], r6, r4, %[a]\n"
          "ldrd r12, r6, [lr, #8]\n"
          "smlad %[b], r12, r5, %[b]\n"
          "smlad %[b], r6, r4, %[b]\n"
          "ldrd r12, r6, [lr, #16]\n"
          "smlad %[c], r12, r5, %[c]\n"
          "smlad %[c], r6, r4, %[c]\n"
          "ldrd r12, r6, [lr, #24]\n"
          "smlad %[d], r12, r5, %[d]\n"
          "smlad %[d], r6, r4, %[d]\n"
          "subs %[left], %[left], #1\n"
          "bne 1b\n"
          : NNJAX_FOUR_SUMS, [index] "+&r"(index), [w] "+&r"(w), [left] "+&r"(left)
          : [panel] "r"(panel)
          : "r4", "r5", "r6", "r12", "lr", "cc", "memory"));
#else
      for (; left; left--, w += 4) {
        const uint8_t *x = panel + 16 * *index++;
        add_weighted(&own, x, 4, w[0]);
        add_weighted(&own, x + 1, 4, w[1]);
        add_weighted(&own, x + 2, 4, w[2]);
        add_weighted(&own, x + 3, 4, w[3]);
      }
#endif
    }
    store_four_sums(own, 0, sum);
  }
  weights->values = w;
  weights->indices = index;
}

#define NNJAX_MULTIPLY_INPUT         \
  "ldrb lr, [%[index]], #1\n"        \
  "ldr lr, [%[panel], lr, lsl #2]\n" \
  "ldrsb r6, [%[w]], #1\n"           \
  "uxtb16 r12, lr\n"                 \
  "uxtb16 lr, lr, ror #8\n"          \
  "smlabb %[a], r12, r6, %[a]\n"     \
  "smlabb %[b], lr, r6, %[b]\n"      \
  "smlatb %[c], r12, r6, %[c]\n"     \
  "smlatb %[d], lr, r6, %[d]\n"

/* Weights: those that are not zero, in fours. A row is cut into panels of 256 inputs. `counts`
   has each panel's number of fours, and `indices` each weight's place in its panel. */
static void multiply_tile_by_sparse(weight_cursor_t *weights, const void *tile, int32_t units,
                                    unit_sums_t *sums) {
  const int8_t *w = (const int8_t *)weights->values;
  const uint8_t *index = weights->indices;
  for (int32_t *sum = sums->of_int8, *end = sum + 4 * units; sum != end; sum += 4) {
    four_sums_t own = {0, 0, 0, 0};
    for (int32_t start = 0; start < weights->depth; start += 256) {
      const uint8_t *panel = (const uint8_t *)tile + 4 * start;
      int32_t left = *weights->counts++;
      if (!left) continue;
#if NNJAX_HELIUM
      own = helium_tile_by_sparse(own, panel, index, w, 4 * left);
      index += 4 * left;
      w += 4 * left;
#elif NNJAX_DSP
      NNJAX_WITH_FOUR_SUMS(own, __asm__(
          "1:" NNJAX_MULTIPLY_INPUT NNJAX_MULTIPLY_INPUT NNJAX_MULTIPLY_INPUT NNJAX_MULTIPLY_INPUT
          "subs %[left], %[left], #1\n"
          "bne 1b\n"
          : NNJAX_FOUR_SUMS, [index] "+&r"(index), [w] "+&r"(w), [left] "+&r"(left)
          : [panel] "r"(panel)
          : "r6", "r12", "lr", "cc", "memory"));
#else
      for (left *= 4; left; left--) add_weighted(&own, panel + 4 * *index++, 1, *w++);
#endif
    }
    store_four_sums(own, 0, sum);
  }
  weights->values = w;
  weights->indices = index;
}
