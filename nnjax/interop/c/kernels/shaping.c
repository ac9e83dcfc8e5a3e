/* Moving values without computing any. */

#include <stdint.h>

static void copy_T(const T *x, T *y, int32_t size) {
  for (int32_t i = 0; i < size; i++) y[i] = x[i];
}

static void fill_T(T *y, int32_t size, T value) {
  for (int32_t i = 0; i < size; i++) y[i] = value;
}

typedef struct {
  axes_t shape, x, y;
} strided_copy_params_t;

/* Transposes, slices, pads or concatenates, as the strides have it. */
static void strided_copy_T(const strided_copy_params_t *params, const T *x, T *y) {
  const strided_copy_params_t p = *params;
  FOR_EACH_CELL(p.shape) y[CELL(p.y)] = x[CELL(p.x)];
}

/* Takes (outer, count, inner) from (outer, length, inner). Returns 0 if an index is out of range.
 */
static int gather_T(const T *x, const int32_t *indices, T *y, int32_t outer, int32_t length,
                    int32_t count, int32_t inner) {
  for (; outer > 0; outer--, x += length * inner) {
    for (int32_t i = 0; i < count; i++) {
      const int32_t index = indices[i];
      if (index < 0 || index >= length) return 0;
      for (int32_t j = 0; j < inner; j++) *y++ = x[index * inner + j];
    }
  }
  return 1;
}

typedef struct {
  axes_t shape, condition, a, b;
} select_params_t;

static void select_T(const select_params_t *params, const uint8_t *condition, const T *a,
                     const T *b, T *y) {
  const select_params_t p = *params;
  FOR_EACH_CELL(p.shape) *y++ = condition[CELL(p.condition)] ? a[CELL(p.a)] : b[CELL(p.b)];
}

/* Four bytes of any type. GCC tracks the types that a function reads even across calls. */
#if defined(__GNUC__)
typedef int32_t __attribute__((may_alias)) any_word_t;
#else
typedef int32_t any_word_t;
#endif

/* Copies within the arena, also between places that overlap. Small C libraries' memmove takes one
   byte at a time. */
static void move_words(const any_word_t *x, any_word_t *y, int32_t size) {
  const any_word_t *const end = x + size;
  if (y <= x) {
    while (x != end) *y++ = *x++;
    return;
  }
  const any_word_t *from = end;
  for (y += size; from - x >= 4; from -= 4, y -= 4) {
    const int32_t a = from[-1], b = from[-2], c = from[-3], d = from[-4];
    y[-1] = a, y[-2] = b, y[-3] = c, y[-4] = d;
  }
  while (from != x) *--y = *--from;
}
