/* Which tuned inner loops a build takes. All give the same results from the same constants.

   Their assembly leaves r7 for a frame pointer. It names the high registers itself, and leaves the
   compiler only low ones to choose from, since GCC otherwise runs out of those. */

#include <stdint.h>

/* The DSP instructions of the Cortex-M4, M7, M33 and M55. */
#if defined(__GNUC__) && defined(__ARM_FEATURE_DSP) && defined(__ARM_FEATURE_UNALIGNED) && \
    defined(__ARMEL__) && defined(__ARM_ARCH_PROFILE) && __ARM_ARCH_PROFILE == 'M'
#define NNJAX_DSP 1
#else
#define NNJAX_DSP 0
#endif

/* The vector instructions of the Cortex-M55 and M85. */
#if NNJAX_DSP && defined(__ARM_FEATURE_MVE)
#define NNJAX_HELIUM 1
#else
#define NNJAX_HELIUM 0
#endif

/* The short Thumb instructions of the Cortex-M0 and M23, most of which reach only r0 to r7. */
#if defined(__GNUC__) && defined(__thumb__) && !defined(__thumb2__) && \
    defined(__ARM_ARCH_PROFILE) && __ARM_ARCH_PROFILE == 'M'
#define NNJAX_THUMB_1 1
#else
#define NNJAX_THUMB_1 0
#endif

/* A step of an inner loop, which must not become a call even when optimising for size. */
#if defined(__GNUC__) && defined(__OPTIMIZE__)
#define NNJAX_STEP __attribute__((always_inline, unused)) static inline
#elif defined(__GNUC__)
#define NNJAX_STEP __attribute__((unused)) static inline
#else
#define NNJAX_STEP static inline
#endif

/* Splits a register of four int8 values into two of int16 pairs: (0, 2) and (1, 3). */
#define NNJAX_SPLIT_BYTES(even, odd) \
  "sxtb16 " even ", " odd "\n"       \
  "sxtb16 " odd ", " odd ", ror #8\n"

/* Four sums, which stay in registers. */
typedef struct {
  int32_t a, b, c, d;
} four_sums_t;

NNJAX_STEP void store_four_sums(four_sums_t own, int32_t shift, int32_t *sums) {
  sums[0] = own.a >> shift;
  sums[1] = own.b >> shift;
  sums[2] = own.c >> shift;
  sums[3] = own.d >> shift;
}

/* Runs an assembly statement that has NNJAX_FOUR_SUMS among its operands. */
#define NNJAX_WITH_FOUR_SUMS(own, statement)                             \
  do {                                                                   \
    register int32_t a __asm__("r8") = own.a, b __asm__("r9") = own.b;   \
    register int32_t c __asm__("r10") = own.c, d __asm__("r11") = own.d; \
    statement;                                                           \
    own.a = a, own.b = b, own.c = c, own.d = d;                          \
  } while (0)

#define NNJAX_FOUR_SUMS [a] "+&r"(a), [b] "+&r"(b), [c] "+&r"(c), [d] "+&r"(d)
