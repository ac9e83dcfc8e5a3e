/* Loops over three axes, along which each array has its own strides. */

#include <stdint.h>

/* The lengths of the axes, or an array's strides along them. A stride of 0 repeats a value. */
typedef struct {
  int32_t plane, row, column;
} axes_t;

#define FOR_EACH_CELL(shape)                              \
  for (int32_t plane = 0; plane < (shape).plane; plane++) \
    for (int32_t row = 0; row < (shape).row; row++)       \
      for (int32_t column = 0; column < (shape).column; column++)

/* Inside FOR_EACH_CELL, the index of the cell in an array that has these strides. */
#define CELL(strides) (plane * (strides).plane + row * (strides).row + column * (strides).column)
