/* The inner loops of the int8 kernels for Helium, the vector instructions of the Cortex-M55.

   Each does what the portable loop beside its call does. No count may be zero. */

#include <stdint.h>

/* Runs an assembly statement that has NNJAX_FOUR_SUMS among its operands, in the even registers
   that sums across a vector need. */
#define NNJAX_WITH_EVEN_SUMS(own, statement)                            \
  do {                                                                  \
    register int32_t a __asm__("r4") = own.a, b __asm__("r6") = own.b;  \
    register int32_t c __asm__("r8") = own.c, d __asm__("r10") = own.d; \
    statement;                                                          \
    own.a = a, own.b = b, own.c = c, own.d = d;                         \
  } while (0)

/* Loads 16 words, and deals them out to q0 to q3 in turn. */
#define NNJAX_DEAL_WORDS(from)              \
  "vld40.32 {q0, q1, q2, q3}, [" from "]\n" \
  "vld41.32 {q0, q1, q2, q3}, [" from "]\n" \
  "vld42.32 {q0, q1, q2, q3}, [" from "]\n" \
  "vld43.32 {q0, q1, q2, q3}, [" from "]!\n"

/* Adds the products of q4 with each of q0 to q3 to the four sums. */
#define NNJAX_DOT_FOUR_VECTORS \
  "vmladava.s8 %[a], q0, q4\n" \
  "vmladava.s8 %[b], q1, q4\n" \
  "vmladava.s8 %[c], q2, q4\n" \
  "vmladava.s8 %[d], q3, q4\n"

/* Helium multiplies signed bytes, so its tiles lack the 128. This adds 128 times the weights. */
#define NNJAX_ADD_OFFSET          \
  "add %[a], %[a], r12, lsl #7\n" \
  "add %[b], %[b], r12, lsl #7\n" \
  "add %[c], %[c], r12, lsl #7\n" \
  "add %[d], %[d], r12, lsl #7\n"

/* Scales the sums in q0 as `scale_to_int8` does. Each operand is a register or a vector. */
#define NNJAX_SCALE_VECTOR(multiplier, shift) \
  "vqrdmulh.s32 q0, q0, " multiplier "\n"     \
  "vshr.s32 q1, q0, #31\n vadd.i32 q0, q0, q1\n vrshl.s32 q0, " shift "\n"

#define NNJAX_VECTOR_TO_INT8         \
  "vadd.i32 q0, q0, %[zero_point]\n" \
  "vqmovnb.s32 q0, q0\n"             \
  "vqmovnb.s16 q0, q0\n"

#if NNJAX_HELIUM
NNJAX_STEP void helium_copy(const void *x, void *y, int32_t bytes) {
  __asm__ volatile(
      "dlstp.8 lr, %[bytes]\n"
      "1: vldrb.8 q0, [%[x]], #16\n"
      "vstrb.8 q0, [%[y]], #16\n"
      "letp lr, 1b\n"
      : [x] "+&r"(x), [y] "+&r"(y)
      : [bytes] "r"(bytes)
      : "q0", "lr", "memory");
}
#endif

#if NNJAX_HELIUM
NNJAX_STEP void helium_select_bytes(const void *x, const uint16_t *kept, int32_t count, void *y) {
  __asm__ volatile(
      "dlstp.16 lr, %[count]\n"
      "1: vldrh.16 q1, [%[kept]], #16\n"
      "vldrb.u16 q0, [%[x], q1]\n"
      "vstrb.16 q0, [%[y]], #8\n"
      "letp lr, 1b\n"
      : [kept] "+&r"(kept), [y] "+&l"(y)
      : [x] "r"(x), [count] "r"(count)
      : "q0", "q1", "lr", "memory");
}
#endif

#if NNJAX_HELIUM
NNJAX_STEP void helium_look_up(const int8_t *x, void *y, int32_t size, const void *table) {
  __asm__ volatile(
      "vmov.i8 q2, #128\n"
      "dlstp.8 lr, %[size]\n"
      "1: vldrb.8 q1, [%[x]], #16\n"
      "veor q1, q1, q2\n"
      "vldrb.u8 q0, [%[table], q1]\n"
      "vstrb.8 q0, [%[y]], #16\n"
      "letp lr, 1b\n"
      : [x] "+&r"(x), [y] "+&r"(y)
      : [table] "r"(table), [size] "r"(size)
      : "q0", "q1", "q2", "lr", "memory");
}
#endif

#if NNJAX_HELIUM
NNJAX_STEP void helium_arrange_in_blocks(const void *patch, int32_t depth, uint8_t *block) {
  __asm__ volatile(
      "mov r12, #0\n"
      "vidup.u32 q1, r12, #4\n"
      "dlstp.8 lr, %[depth]\n"
      "1: vldrb.8 q0, [%[patch]], #16\n"
      "vstrw.32 q0, [%[block], q1, uxtw #2]\n"
      "add %[block], %[block], #64\n"
      "letp lr, 1b\n"
      : [patch] "+&r"(patch), [block] "+&r"(block)
      : [depth] "r"(depth)
      : "q0", "q1", "r12", "lr", "memory");
}
#endif

#if NNJAX_HELIUM
NNJAX_STEP void helium_arrange_by_input(const int8_t *x, int32_t depth, uint8_t *inputs) {
  __asm__ volatile(
      "mov r12, #0\n"
      "vidup.u8 q1, r12, #4\n"
      "vmov.i8 q2, #128\n"
      "dlstp.8 lr, %[depth]\n"
      "1: vldrb.8 q0, [%[x]], #16\n"
      "veor q0, q0, q2\n"
      "vstrb.8 q0, [%[inputs], q1]\n"
      "add %[inputs], %[inputs], #64\n"
      "letp lr, 1b\n"
      : [x] "+&r"(x), [inputs] "+&r"(inputs)
      : [depth] "r"(depth)
      : "q0", "q1", "q2", "r12", "lr", "memory");
}
#endif

#if NNJAX_HELIUM
NNJAX_STEP four_sums_t helium_tile_by_int8(const uint8_t *x, const int8_t *w, int32_t depth) {
  four_sums_t own = {0, 0, 0, 0};
  NNJAX_WITH_EVEN_SUMS(own, __asm__(
      "mov r12, #0\n"
      "dlstp.8 lr, %[depth]\n"
      "1: vldrb.8 q4, [%[w]], #16\n"
      "vaddva.s8 r12, q4\n"
      NNJAX_DEAL_WORDS("%[x]") NNJAX_DOT_FOUR_VECTORS
      "letp lr, 1b\n" NNJAX_ADD_OFFSET
      : NNJAX_FOUR_SUMS, [x] "+&r"(x), [w] "+&r"(w)
      : [depth] "r"(depth)
      : "q0", "q1", "q2", "q3", "q4", "r12", "lr", "memory"));
  return own;
}
#endif

#if NNJAX_HELIUM
/* Loads each word of weights twice, and keeps the low nibbles of one and the high of the other. */
NNJAX_STEP four_sums_t helium_tile_by_int4(const uint8_t *x, const int8_t *w, int32_t depth) {
  static const uint32_t offsets_and_shifts[8] = {0, 0, 4, 4, 4, 0, 4, 0};
  four_sums_t own = {0, 0, 0, 0};
  NNJAX_WITH_EVEN_SUMS(own, __asm__(
      "vldrw.32 q5, [%[table]]\n"
      "vldrw.32 q6, [%[table], #16]\n"
      "vmov.i8 q7, #0xF0\n"
      "mov r12, #0\n"
      "dlstp.8 lr, %[depth]\n"
      "1: vldrw.u32 q4, [%[w], q5]\n"
      "add %[w], %[w], #8\n"
      "vshl.u32 q4, q4, q6\n"
      "vand q4, q4, q7\n"
      "vaddva.s8 r12, q4\n"
      NNJAX_DEAL_WORDS("%[x]") NNJAX_DOT_FOUR_VECTORS
      "letp lr, 1b\n" NNJAX_ADD_OFFSET
      : NNJAX_FOUR_SUMS, [x] "+&r"(x), [w] "+&r"(w)
      : [depth] "r"(depth), [table] "r"(offsets_and_shifts)
      : "q0", "q1", "q2", "q3", "q4", "q5", "q6", "q7", "r12", "lr", "memory"));
  return own;
}
#endif

#if NNJAX_HELIUM
NNJAX_STEP four_sums_t helium_tile_by_blocks(four_sums_t own, const uint8_t *panel,
                                             const uint8_t *index, const int8_t *w,
                                             int32_t blocks) {
  NNJAX_WITH_EVEN_SUMS(own, __asm__(
      "mov r12, #0\n"
      "dlstp.32 lr, %[blocks]\n"
      "1: vldrb.u32 q1, [%[index]], #4\n"
      "vshl.i32 q1, q1, #4\n"
      "vadd.i32 q1, q1, %[panel]\n"
      "vldrw.32 q2, [%[w]], #16\n"
      "vaddva.s8 r12, q2\n"
      "vldrw.u32 q0, [q1]\n"
      "vmladava.s8 %[a], q0, q2\n"
      "vldrw.u32 q0, [q1, #4]\n"
      "vmladava.s8 %[b], q0, q2\n"
      "vldrw.u32 q0, [q1, #8]\n"
      "vmladava.s8 %[c], q0, q2\n"
      "vldrw.u32 q0, [q1, #12]\n"
      "vmladava.s8 %[d], q0, q2\n"
      "letp lr, 1b\n" NNJAX_ADD_OFFSET
      : NNJAX_FOUR_SUMS, [index] "+&l"(index), [w] "+&r"(w)
      : [panel] "r"(panel), [blocks] "r"(blocks)
      : "q0", "q1", "q2", "r12", "lr", "memory"));
  return own;
}
#endif

#if NNJAX_HELIUM
NNJAX_STEP four_sums_t helium_tile_by_sparse(four_sums_t own, const uint8_t *panel,
                                             const uint8_t *index, const int8_t *w, int32_t count) {
  NNJAX_WITH_EVEN_SUMS(own, __asm__(
      "add r9, %[panel], #1\n"
      "add r11, %[panel], #2\n"
      "add r12, %[panel], #3\n"
      "dlstp.16 lr, %[count]\n"
      "1: vldrb.u16 q1, [%[index]], #8\n"
      "vshl.i16 q1, q1, #2\n"
      "vldrb.s16 q2, [%[w]], #8\n"
      "vldrb.u16 q0, [%[panel], q1]\n"
      "vmladava.s16 %[a], q0, q2\n"
      "vldrb.u16 q0, [r9, q1]\n"
      "vmladava.s16 %[b], q0, q2\n"
      "vldrb.u16 q0, [r11, q1]\n"
      "vmladava.s16 %[c], q0, q2\n"
      "vldrb.u16 q0, [r12, q1]\n"
      "vmladava.s16 %[d], q0, q2\n"
      "letp lr, 1b\n"
      : NNJAX_FOUR_SUMS, [index] "+&l"(index), [w] "+&l"(w)
      : [panel] "r"(panel), [count] "r"(count)
      : "q0", "q1", "q2", "r9", "r11", "r12", "lr", "memory"));
  return own;
}
#endif

#if NNJAX_HELIUM
/* Takes `steps` of 16 inputs for four interleaved units. */
NNJAX_STEP four_sums_t helium_pixel_by_int8(const int8_t *x, const int8_t *w, int32_t steps) {
  four_sums_t own = {0, 0, 0, 0};
  NNJAX_WITH_EVEN_SUMS(own, __asm__(
      "wls lr, %[steps], 2f\n"
      "1: vldrb.8 q4, [%[x]], #16\n" NNJAX_DEAL_WORDS("%[w]") NNJAX_DOT_FOUR_VECTORS
      "le lr, 1b\n"
      "2:\n"
      : NNJAX_FOUR_SUMS, [x] "+&r"(x), [w] "+&r"(w)
      : [steps] "r"(steps)
      : "q0", "q1", "q2", "q3", "q4", "lr", "memory"));
  return own;
}
#endif

/* The loops over units and panels around `gather`, which loads the next inputs from the panel in r9
   into q0, by the indices at r6. A count stands for 2^count_bits indices, and an index for
   2^block_bits weights. Rows are so short that these loops would be half the work in C. */
#define NNJAX_SPARSE_ROWS(gather, lane_bits, count_bits, block_bits, panel_size)             \
  const uint8_t *index = weights->indices, *count = weights->counts;                         \
  const void *w = weights->values;                                                           \
  register const int8_t *start __asm__("r10") = x, *end __asm__("r11") = x + weights->depth; \
  __asm__ volatile(                                                                          \
      "1: mov r12, #0\n"                                                                     \
      "mov r9, %[start]\n"                                                                   \
      "2: ldrb lr, [%[count]], #1\n"                                                         \
      "lsl lr, lr, #" count_bits "\n"                                                        \
      "mov r6, %[index]\n"                                                                   \
      "mov r8, %[w]\n"                                                                       \
      "add %[index], %[index], lr\n"                                                         \
      "add %[w], %[w], lr, lsl #" block_bits "\n"                                            \
      "wlstp." lane_bits " lr, lr, 4f\n"                                                     \
      "3:" gather "vldrw.32 q2, [r8], #16\n"                                                 \
      "vmladava.s8 r12, q0, q2\n"                                                            \
      "letp lr, 3b\n"                                                                        \
      "4: add r9, r9, #" panel_size "\n"                                                     \
      "cmp r9, %[end]\n"                                                                     \
      "blo 2b\n"                                                                             \
      "str r12, [%[sum]], #4\n"                                                              \
      "subs %[units], %[units], #1\n"                                                        \
      "bne 1b\n"                                                                             \
      : [index] "+&r"(index), [count] "+&r"(count), [w] "+&r"(w), [sum] "+&r"(sum),          \
        [units] "+&r"(units)                                                                 \
      : [start] "r"(start), [end] "r"(end)                                                   \
      : "q0", "q1", "q2", "r6", "r8", "r9", "r12", "lr", "cc", "memory");                    \
  weights->values = w;                                                                       \
  weights->indices = index;                                                                  \
  weights->counts = count

#if NNJAX_HELIUM
/* x must be aligned to a word. */
NNJAX_STEP void helium_pixel_by_blocks(weight_cursor_t *weights, const int8_t *x, int32_t units,
                                       int32_t *sum) {
  NNJAX_SPARSE_ROWS("vldrb.u32 q1, [r6], #4\n vldrw.u32 q0, [r9, q1, uxtw #2]\n", "32", "1", "2",
                    "512");
}
#endif

#if NNJAX_HELIUM
NNJAX_STEP void helium_pixel_by_sparse(weight_cursor_t *weights, const int8_t *x, int32_t units,
                                       int32_t *sum) {
  NNJAX_SPARSE_ROWS("vldrb.8 q1, [r6], #16\n vldrb.u8 q0, [r9, q1]\n", "8", "2", "0", "256");
}
#endif

#if NNJAX_HELIUM
/* The depthwise sums of eight channels. Long multiplies take the even and the odd ones apart. */
NNJAX_STEP void helium_eight_channels(const int32_t *tap, int32_t taps, const void *x,
                                      const void *w, int32_t zero_point, void *sums) {
  __asm__ volatile(
      "vmov.i32 q2, #0\n"
      "vmov.i32 q3, #0\n"
      "dls lr, %[taps]\n"
      "1: ldrd r6, r12, [%[tap]], #8\n"
      "add r6, r6, %[x]\n"
      "vldrb.s16 q0, [r6]\n"
      "vsub.i16 q0, q0, %[zero_point]\n"
      "add r6, r12, %[w]\n"
      "vldrb.s16 q1, [r6]\n"
      "vmullb.s16 q4, q0, q1\n"
      "vadd.i32 q2, q2, q4\n"
      "vmullt.s16 q4, q0, q1\n"
      "vadd.i32 q3, q3, q4\n"
      "le lr, 1b\n"
      "vst20.32 {q2, q3}, [%[sums]]\n"
      "vst21.32 {q2, q3}, [%[sums]]\n"
      : [tap] "+&r"(tap)
      : [taps] "r"(taps), [x] "r"(x), [w] "r"(w), [zero_point] "r"(zero_point), [sums] "r"(sums)
      : "q0", "q1", "q2", "q3", "q4", "r6", "r12", "lr", "memory");
}
#endif

#if NNJAX_HELIUM
/* Finishes one pixel whose units each have a multiplier and a shift. */
NNJAX_STEP void helium_finish_pixel(const int32_t *sum, const int32_t *bias,
                                    const int32_t *multiplier, const int8_t *shift,
                                    int32_t zero_point, int32_t units, int8_t *y) {
  __asm__ volatile(
      "dlstp.32 lr, %[units]\n"
      "1: vldrw.32 q0, [%[sum]], #16\n"
      "vldrw.32 q1, [%[bias]], #16\n"
      "vadd.i32 q0, q0, q1\n"
      "vldrw.32 q2, [%[multiplier]], #16\n"
      "vldrb.s32 q3, [%[shift]], #4\n"
      NNJAX_SCALE_VECTOR("q2", "q0, q3") NNJAX_VECTOR_TO_INT8
      "vstrb.32 q0, [%[y]], #4\n"
      "letp lr, 1b\n"
      : [sum] "+&r"(sum), [bias] "+&r"(bias), [multiplier] "+&r"(multiplier), [shift] "+&l"(shift),
        [y] "+&l"(y)
      : [zero_point] "r"(zero_point), [units] "r"(units)
      : "q0", "q1", "q2", "q3", "lr", "memory");
}
#endif

#if NNJAX_HELIUM
/* Finishes one pixel whose units share a multiplier and a shift. */
NNJAX_STEP void helium_finish_alike(const int32_t *sum, const int32_t *bias, int32_t multiplier,
                                    int32_t shift, int32_t zero_point, int32_t units, int8_t *y) {
  __asm__ volatile(
      "dlstp.32 lr, %[units]\n"
      "1: vldrw.32 q0, [%[sum]], #16\n"
      "vldrw.32 q1, [%[bias]], #16\n"
      "vadd.i32 q0, q0, q1\n"
      NNJAX_SCALE_VECTOR("%[multiplier]", "%[shift]") NNJAX_VECTOR_TO_INT8
      "vstrb.32 q0, [%[y]], #4\n"
      "letp lr, 1b\n"
      : [sum] "+&r"(sum), [bias] "+&r"(bias), [y] "+&l"(y)
      : [multiplier] "r"(multiplier), [shift] "r"(shift), [zero_point] "r"(zero_point),
        [units] "r"(units)
      : "q0", "q1", "lr", "memory");
}
#endif

#if NNJAX_HELIUM
/* Finishes a tile whose units each have a multiplier and a shift. Its pixels lie `width` apart. */
NNJAX_STEP void helium_finish_tile(const int32_t *sum, const int32_t *bias,
                                   const int32_t *multiplier, const int8_t *shift,
                                   int32_t zero_point, int32_t units, int8_t *y, int32_t width) {
  register int32_t offset __asm__("r8") = zero_point;
  __asm__ volatile(
      "mov r12, #0\n"
      "vidup.u32 q2, r12, #1\n"
      "vmul.i32 q2, q2, %[width]\n"
      "dls lr, %[units]\n"
      "1: vldrw.32 q0, [%[sum]], #16\n"
      "ldr r12, [%[bias]], #4\n"
      "vadd.i32 q0, q0, r12\n"
      "ldr r12, [%[multiplier]], #4\n"
      "ldrsb %[width], [%[shift]], #1\n"
      NNJAX_SCALE_VECTOR("r12", "%[width]") NNJAX_VECTOR_TO_INT8
      "vstrb.32 q0, [%[y], q2]\n"
      "add %[y], %[y], #1\n"
      "le lr, 1b\n"
      : [sum] "+&r"(sum), [bias] "+&r"(bias), [multiplier] "+&r"(multiplier), [shift] "+&r"(shift),
        [y] "+&r"(y), [width] "+&r"(width)
      : [zero_point] "r"(offset), [units] "r"(units)
      : "q0", "q1", "q2", "r12", "lr", "memory");
}
#endif

#if NNJAX_HELIUM
NNJAX_STEP void helium_add(const residual_add_t *add, const int8_t *coarse, const int8_t *fine,
                           int8_t *y, int32_t size) {
  register int32_t fine_multiplier __asm__("r8") = add->fine_multiplier;
  register int32_t fine_shift __asm__("r9") = add->fine_shift;
  register int32_t multiplier __asm__("r10") = add->multiplier, shift __asm__("r11") = add->shift;
  __asm__ volatile(
      "dlstp.32 lr, %[size]\n"
      "1: vldrb.s32 q0, [%[fine]], #4\n"
      "vsub.i32 q0, q0, %[fine_zero]\n"
      "vshl.i32 q0, q0, #20\n"
      NNJAX_SCALE_VECTOR("%[fine_multiplier]", "%[fine_shift]")
      "vldrb.s32 q1, [%[coarse]], #4\n"
      "vsub.i32 q1, q1, %[coarse_zero]\n"
      "vshl.i32 q1, q1, #19\n"
      "vadd.i32 q0, q0, q1\n" NNJAX_SCALE_VECTOR("%[multiplier]", "%[shift]") NNJAX_VECTOR_TO_INT8
      "vstrb.32 q0, [%[y]], #4\n"
      "letp lr, 1b\n"
      : [coarse] "+&l"(coarse), [fine] "+&l"(fine), [y] "+&l"(y)
      : [size] "r"(size), [coarse_zero] "r"(add->coarse_zero_point),
        [fine_zero] "r"(add->fine_zero_point), [zero_point] "r"(add->zero_point),
        [fine_multiplier] "r"(fine_multiplier), [fine_shift] "r"(fine_shift),
        [multiplier] "r"(multiplier), [shift] "r"(shift)
      : "q0", "q1", "lr", "memory");
}
#endif
