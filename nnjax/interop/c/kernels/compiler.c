/* What the kernels ask of the compiler. */

/* A kernel keeps its own stack frame, and its accesses to the arena stay apart from those of the
   next, which may use the same bytes for another type. */
#if defined(__GNUC__)
#define NNJAX_KERNEL __attribute__((noinline)) static
#else
#define NNJAX_KERNEL static
#endif

#if defined(__GNUC__)
#define NNJAX_ALIGNED_TO(bytes) __attribute__((aligned(bytes)))
#else
#define NNJAX_ALIGNED_TO(bytes)
#endif

/* Define this to time the layers. It runs after each, with the layer's number. */
#ifndef NNJAX_AFTER_LAYER
#define NNJAX_AFTER_LAYER(index)
#endif
