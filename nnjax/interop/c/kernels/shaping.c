/* Moving values without computing any. */

#include <stdint.h>

static void copy_T(const T *x, T *y, int32_t size) {
  for (int32_t i = 0; i < size; i++) y[i] = x[i];
}

static void fill_T(T *y, int32_t size, T value) {
  for (int32_t i = 0; i < size; i++) y[i] = value;
}

/* Whether all values lie from 0 to last. */
static int all_within(const int32_t *x, int32_t size, int32_t last) {
  for (int32_t i = 0; i < size; i++) {
    if (x[i] < 0 || x[i] > last) return 0;
  }
  return 1;
}
