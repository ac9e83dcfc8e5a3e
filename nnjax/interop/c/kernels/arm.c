/* Which tuned inner loops a build takes. All give the same results from the same constants.

   Their assembly uses at most 13 registers, which leaves one for a frame pointer. */

/* The DSP instructions of the Cortex-M4, M7, M33 and M55. */
#if defined(__GNUC__) && defined(__ARM_FEATURE_DSP) && defined(__ARM_FEATURE_UNALIGNED) && \
    defined(__ARMEL__) && defined(__ARM_ARCH_PROFILE) && __ARM_ARCH_PROFILE == 'M'
#define NNJAX_DSP 1
#else
#define NNJAX_DSP 0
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
