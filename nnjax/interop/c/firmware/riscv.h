/* The part of emulated.c that is particular to 32-bit RISC-V. */

/* With QEMU's `-icount shift=8`, the counter of instructions advances by 256 for each. */
#define COUNTS_PER_INSTRUCTION 256

#define WITH_CSR(code) ".option push\n.option arch, +zicsr\n" code "\n.option pop\n"
#define READ_CSR(name, value) __asm__ volatile(WITH_CSR("csrr %0, " name) : "=r"(value))

/* A fault gets a fresh stack, since its own may be the cause. picolibc finds errno through tp. */
__asm__(
    ".pushsection .vectors, \"ax\"\n"
    ".global reset_handler\n"
    "reset_handler:\n"
    "  la sp, stack_end\n"
    "  la tp, thread_start\n"
    "  la t0, on_fault\n" WITH_CSR("csrw mtvec, t0")
    "  tail board_start\n"
    ".balign 4\n"
    "on_fault:\n"
    "  la sp, fault_stack_end\n"
    "  tail board_fault\n"
    ".popsection\n");

static uint32_t fine_start;
static uint64_t slow_start;

/* Makes the 64 MiB that stand in for flash read-only, so that a stack that overflows faults. */
static void start_processor(void) {
  const uint32_t region = 0x80000000u >> 2 | ((64u << 20 >> 3) - 1), locked_read_execute = 0x9D;
  __asm__ volatile(WITH_CSR("csrw pmpaddr0, %0\n csrw pmpcfg0, %1")
                   :
                   : "r"(region), "r"(locked_read_execute));
}

static inline __attribute__((always_inline)) uint32_t fine_clock(void) {
  uint32_t count;
  READ_CSR("minstret", count);
  return count;
}

/* The counter's upper half, which tells how often the lower one wrapped. */
static inline __attribute__((always_inline)) uint64_t slow_clock(void) {
  uint32_t high, low, again;
  do {
    READ_CSR("minstreth", high);
    low = fine_clock();
    READ_CSR("minstreth", again);
  } while (high != again);
  return (uint64_t)high << 32 | low;
}

static inline __attribute__((always_inline)) void restart_clock(void) {
  slow_start = slow_clock();
  fine_start = fine_clock();
}

static uint64_t instructions_until(uint32_t fine) {
  const uint32_t rest = fine - fine_start;
  const uint64_t wraps = (slow_clock() - slow_start + (1u << 31) - rest) >> 32;
  return (wraps << 32 | rest) / COUNTS_PER_INSTRUCTION;
}

static inline __attribute__((always_inline)) uintptr_t stack_pointer(void) {
  uintptr_t value;
  __asm__ volatile("mv %0, sp" : "=r"(value));
  return value;
}

static uint32_t fault_cause(void) {
  uint32_t cause;
  READ_CSR("mcause", cause);
  return cause;
}

static uint32_t fault_address(void) {
  uint32_t address;
  READ_CSR("mepc", address);
  return address;
}

/* The three instructions around `ebreak` are the signal: uncompressed, and within one page. */
static uintptr_t semihost(uintptr_t operation, const void* arguments) {
  uintptr_t result;
  __asm__ volatile(
      "mv a0, %1\n mv a1, %2\n"
      ".balign 16\n.option push\n.option norvc\n"
      "slli zero, zero, 0x1f\n ebreak\n srai zero, zero, 7\n"
      ".option pop\n mv %0, a0"
      : "=r"(result)
      : "r"(operation), "r"(arguments)
      : "a0", "a1", "memory");
  return result;
}
