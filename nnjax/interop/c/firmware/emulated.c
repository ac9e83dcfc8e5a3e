/* Start-up code and board.h under QEMU. Files and text reach the host by semihosting. */
#include "board.h"

#ifdef __cplusplus
extern "C" {
#endif
/* The processor's own code jumps to these two, once it has set the stack pointer. It is
   assembly, so link-time optimisation would not see that they are used. */
__attribute__((used)) void board_start(void);
__attribute__((used)) void board_fault(void);
/* C++ does not let a program call `main` by that name. */
int board_main(void) __asm__("main");
/* From sections.ld. */
extern uint32_t stack_start[], stack_end[], data_image[], data_start[], data_end[], bss_end[];
#ifdef __cplusplus
}
#endif

#ifdef __riscv
#include "riscv.h"
#else
#include "cortex_m.h"
#endif

enum { SYS_OPEN = 1, SYS_WRITE0 = 4, SYS_WRITE = 5, SYS_READ = 6, SYS_EXIT_EXTENDED = 0x20 };
enum { READ_BINARY = 1, UPDATE_BINARY = 3, WRITE_BINARY = 5 };
enum { APPLICATION_EXIT = 0x20026, FAULT_STATUS = 70 };
#define UNUSED_STACK 0xC5A3D1E7u

static uintptr_t input, output, measurements; /* handles; 0 until the file is opened */
static uintptr_t caller_frame;
static uint64_t overhead; /* the instructions of an empty measurement */
static int is_calibrated;

static void leave(int status) {
  const uintptr_t arguments[] = {APPLICATION_EXIT, (uintptr_t)status};
  for (;;) semihost(SYS_EXIT_EXTENDED, arguments);
}

static uintptr_t open_file(const char* name, uintptr_t mode) {
  uintptr_t arguments[] = {(uintptr_t)name, mode, 0};
  while (name[arguments[2]]) arguments[2]++;
  return semihost(SYS_OPEN, arguments);
}

/* Reads or writes, and returns whether all the bytes were moved. */
static int transfer(uintptr_t operation, uintptr_t file, const void* data, size_t size) {
  const uintptr_t arguments[] = {file, (uintptr_t)data, size};
  return semihost(operation, arguments) == 0;
}

int board_read(void* data, size_t size) {
  if (!input) input = open_file("input.bin", READ_BINARY);
  return transfer(SYS_READ, input, data, size);
}

void board_write(const void* data, size_t size) {
  if (!output) output = open_file("output.bin", WRITE_BINARY);
  transfer(SYS_WRITE, output, data, size);
}

void board_print(const char* text) { semihost(SYS_WRITE0, text); }

static void print_digits(uint64_t number, unsigned base) {
  char text[21], *first = text + 20;
  *first = 0;
  do *--first = "0123456789abcdef"[number % base];
  while (number /= base);
  board_print(first);
}

void board_print_number(int64_t number) {
  if (number < 0) board_print("-");
  print_digits(number < 0 ? 0 - (uint64_t)number : (uint64_t)number, 10);
}

void board_print_float(float number) {
  const double size = number < 0 ? -(double)number : (double)number;
  uint64_t digits, unit;
  if (number < 0) board_print("-");
  if (!(size < 1e14)) {
    board_print(size > 0 ? "huge" : "nan");
    return;
  }
  digits = (uint64_t)(size * 10000 + 0.5);
  print_digits(digits / 10000, 10);
  board_print(".");
  for (unit = 1000; unit; unit /= 10) print_digits(digits / unit % 10, 10);
}

__attribute__((noinline)) void board_begin(void) {
  volatile uint32_t* word = stack_start;
  const uintptr_t top = stack_pointer();
  caller_frame = (uintptr_t)__builtin_dwarf_cfa();
  while ((uintptr_t)word < top) *word++ = UNUSED_STACK;
  restart_clock();
}

static __attribute__((noinline)) board_measurement_t record(uint32_t fine, uintptr_t deepest) {
  board_measurement_t found;
  found.instructions = instructions_until(fine) - overhead;
  found.stack_bytes = caller_frame - deepest;
  if (deepest == (uintptr_t)stack_start) {
    board_print("fault: the stack overflowed\n");
    leave(FAULT_STATUS);
  }
  if (is_calibrated) {
    if (!measurements) measurements = open_file("measurements.bin", UPDATE_BINARY);
    transfer(SYS_WRITE, measurements, &found, sizeof found);
  }
  return found;
}

__attribute__((noinline)) board_measurement_t board_end(void) {
  const uint32_t fine = fine_clock();
  const volatile uint32_t* word = stack_start;
  while (*word == UNUSED_STACK) word++;
  return record(fine, (uintptr_t)word);
}

void board_fault(void) {
  board_print("fault: the processor took exception ");
  print_digits(fault_cause(), 10);
  board_print(" at address 0x");
  print_digits(fault_address(), 16);
  board_print("\n");
  leave(FAULT_STATUS);
}

void board_start(void) {
  const uint32_t* image = data_image;
  volatile uint32_t* word = data_start;
  start_processor();
  while ((uintptr_t)word < (uintptr_t)data_end) *word++ = *image++;
  while ((uintptr_t)word < (uintptr_t)bss_end) *word++ = 0;
  board_begin();
  overhead = board_end().instructions;
  is_calibrated = 1;
  leave(board_main());
}
