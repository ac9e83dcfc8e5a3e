/* The part of emulated.c that is particular to Arm's Cortex-M. */

#define REGISTER(address) (*(volatile uint32_t*)(address))
#define CPACR REGISTER(0xE000ED88u)
#define SYSTICK_CONTROL REGISTER(0xE000E010u)
#define SYSTICK_RELOAD REGISTER(0xE000E014u)
#define SYSTICK_VALUE REGISTER(0xE000E018u)
#define SYSTICK_PERIOD (1u << 24)

/* QEMU's `-icount shift=8` makes an instruction last 256 ns. That is several ticks of SysTick, so
 * the count is exact. SysTick soon wraps, and a slow clock tells how often it did: an interrupt
 * would add its own instructions and stack to the measurement. */
#define NANOSECONDS_PER_INSTRUCTION 256

#if defined(__ARM_ARCH_6M__) /* microbit: the nRF51's TIMER0 */
#define SYSTICK_MHZ 16
#define SLOW_CLOCK_HZ 31250
static void start_slow_clock(void) {
  REGISTER(0x40008508u) = 3; /* 32 bits */
  REGISTER(0x40008510u) = 9; /* 16 MHz / 2^9 */
  REGISTER(0x40008000u) = 1;
}
static inline __attribute__((always_inline)) uint32_t slow_clock(void) {
  REGISTER(0x40008040u) = 1; /* capture */
  return REGISTER(0x40008540u);
}
#else /* mps3-an547 and mps2-an386: the FPGA's 100 Hz counter, which is always running */
#define SYSTICK_MHZ (__ARM_ARCH >= 8 ? 32 : 25)
#define SLOW_CLOCK_HZ 100
#define start_slow_clock()
#define slow_clock() REGISTER(__ARM_ARCH >= 8 ? 0x49302014u : 0x40028014u)
#endif

/* The vector table. A fault gets a fresh stack, since its own may be the cause, and passes on the
 * frame that the processor saved, in PSP. */
__asm__(
    ".pushsection .vectors, \"ax\"\n"
    ".syntax unified\n"
    ".global reset_handler\n"
    "  .word stack_end, reset_handler\n"
    "  .rept 14\n"
    "  .word on_fault\n"
    "  .endr\n"
    ".thumb_func\n"
    "reset_handler:\n"
    "  ldr r0, =board_start\n"
    "  bx r0\n"
    ".thumb_func\n"
    "on_fault:\n"
    "  mov r0, sp\n"
    "  msr psp, r0\n"
    "  ldr r0, =fault_stack_end\n"
    "  mov sp, r0\n"
    "  ldr r0, =board_fault\n"
    "  bx r0\n"
    ".ltorg\n"
    ".popsection\n");

static uint32_t slow_start;

static void start_processor(void) {
#if defined(__ARM_FP) || defined(__ARM_FEATURE_MVE)
  CPACR |= 0xFu << 20; /* the FPU is off at reset */
  __asm__ volatile("dsb\n isb" ::: "memory");
#endif
  start_slow_clock();
  SYSTICK_RELOAD = SYSTICK_PERIOD - 1;
  SYSTICK_CONTROL = 5; /* count the processor's clock, with no interrupt */
}

static inline __attribute__((always_inline)) void restart_clock(void) {
  slow_start = slow_clock();
  SYSTICK_VALUE = 0;
}

#define fine_clock() SYSTICK_VALUE

static uint64_t instructions_until(uint32_t fine) {
  const uint64_t about =
      (uint64_t)(slow_clock() - slow_start) * (SYSTICK_MHZ * 1000000 / SLOW_CLOCK_HZ);
  const uint32_t rest = (SYSTICK_PERIOD - fine) % SYSTICK_PERIOD;
  const uint64_t wraps = (about + SYSTICK_PERIOD / 2 - rest) / SYSTICK_PERIOD;
  const uint32_t ticks_per_thousand = SYSTICK_MHZ * NANOSECONDS_PER_INSTRUCTION;
  return ((wraps * SYSTICK_PERIOD + rest) * 1000 + ticks_per_thousand / 2) / ticks_per_thousand;
}

static inline __attribute__((always_inline)) uintptr_t stack_pointer(void) {
  uintptr_t value;
  __asm__ volatile("mov %0, sp" : "=r"(value));
  return value;
}

static uint32_t fault_cause(void) {
  uint32_t number;
  __asm__ volatile("mrs %0, ipsr" : "=r"(number));
  return number;
}

static uint32_t fault_address(void) {
  const uint32_t* frame;
  __asm__ volatile("mrs %0, psp" : "=r"(frame));
  return (uintptr_t)frame >= (uintptr_t)stack_start ? frame[6] : 0;
}

static uintptr_t semihost(uintptr_t operation, const void* arguments) {
  uintptr_t result;
  __asm__ volatile("mov r0, %1\n mov r1, %2\n bkpt 0xAB\n mov %0, r0"
                   : "=r"(result)
                   : "r"(operation), "r"(arguments)
                   : "r0", "r1", "memory");
  return result;
}
