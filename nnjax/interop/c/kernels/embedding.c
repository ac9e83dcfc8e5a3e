/* Looking up the rows of a table of int4 codes, which stay packed. */

#include <stdint.h>

typedef float factor_for_float32;

typedef int32_t factor_for_int8;

static inline float scale_code_to_float32(int32_t code, float factor, int32_t zero_point) {
  (void)zero_point;
  return (float)code * factor;
}

/* The factor has 20 bits of fraction. */
static inline int8_t scale_code_to_int8(int32_t code, int32_t factor, int32_t zero_point) {
  return saturate_to_int8(rounding_divide_by_pot(code * factor, 20) + zero_point);
}

/* Each row starts a byte, in the low nibble. `step` is 1 if each row has its own factor, and 0 if
   all share one. Returns 0 if an index is out of range. */
static int gather_packed_T(const int8_t *table, const int32_t *indices, T *y, int32_t rows,
                           int32_t count, int32_t width, const factor_for_T *factors, int32_t step,
                           int32_t zero_point) {
  for (int32_t i = 0; i < count; i++) {
    const int32_t row = indices[i];
    if (row < 0 || row >= rows) return 0;
    const int8_t *codes = table + row * ((width + 1) / 2);
    const factor_for_T factor = factors[row * step];
    for (int32_t j = 0; j < width; j++) {
      *y++ = scale_code_to_T(int4_at(codes, j), factor, zero_point);
    }
  }
  return 1;
}
