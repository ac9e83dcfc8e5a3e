/* board.h on a computer with an operating system. */
#include <inttypes.h>
#include <stdio.h>

#include "board.h"

static FILE *input, *output, *measurements;

int board_read(void* data, size_t size) {
  if (!input) input = fopen("input.bin", "rb");
  return input && fread(data, 1, size, input) == size;
}

void board_write(const void* data, size_t size) {
  if (!output) output = fopen("output.bin", "wb");
  if (output) fwrite(data, 1, size, output);
}

void board_print(const char* text) { fputs(text, stdout); }

void board_print_number(int64_t number) { printf("%" PRId64, number); }

void board_print_float(float number) { printf("%.4f", (double)number); }

void board_begin(void) {}

board_measurement_t board_end(void) {
  const board_measurement_t nothing = {0, 0};
  if (!measurements) measurements = fopen("measurements.bin", "r+b");
  if (measurements) fwrite(&nothing, sizeof nothing, 1, measurements);
  return nothing;
}
