/* What a program can ask of an emulated board, or of the host: files, text and measurements. */
#ifndef BOARD_H_INCLUDED
#define BOARD_H_INCLUDED

#include <stddef.h>
#include <stdint.h>

/* Reads the next `size` bytes of input.bin. Returns 1, or 0 if fewer are left. */
int board_read(void* data, size_t size);
/* Appends to output.bin. */
void board_write(const void* data, size_t size);

void board_print(const char* text);
void board_print_number(int64_t number);
void board_print_float(float number);

typedef struct {
  uint64_t instructions;
  uint64_t stack_bytes; /* the most that was in use below the caller's frame */
} board_measurement_t;

/* Measure the code between these two calls, and append the result to measurements.bin
 * if that exists. On the host, both numbers are 0. */
void board_begin(void);
board_measurement_t board_end(void);

#endif
