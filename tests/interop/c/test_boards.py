"""The compilers, the start-up code and the emulators, with programs whose answers are known."""

import numpy as np
import pytest

from nnjax import NnjaxError
from nnjax.interop.c import boards
from nnjax.interop.c.boards import BOARDS, SANITIZERS, WARNINGS, BoardError
from tests.interop.c.toolchains import EMULATED, needs

# The first word of the input chooses what the program does.
PROGRAM = r"""
#include <errno.h>
#include <math.h>
#include "board.h"

#ifdef __riscv
#define SPIN(n) __asm__ volatile("1: addi %0, %0, -1\n bnez %0, 1b" : "+r"(n))
#elif defined(__arm__)
#define SPIN(n) __asm__ volatile(".syntax unified\n1: subs %0, #1\n bne 1b" : "+l"(n) : : "cc")
#else
#define SPIN(n) (void)n
#endif

static volatile float offset = 0.5f;
static volatile uint8_t large[300000];

static __attribute__((noinline)) void spin(uint32_t n) { SPIN(n); }

static __attribute__((noinline)) uint32_t descend(uint32_t depth) {
  volatile uint32_t frame[250];
  frame[0] = depth;
  return (depth > 1 ? descend(depth - 1) : 0) + frame[0];
}

int main(void) {
  uint32_t job = 0, n;
  float x;
  board_read(&job, sizeof job);
  while (job == 0 && board_read(&x, sizeof x)) {
    errno = 1;
    x = expf(x) + offset + large[sizeof large - 1];
    board_write(&x, sizeof x);
  }
  while ((job == 1 || job == 2) && board_read(&n, sizeof n)) {
    void (*volatile measured)(uint32_t) = spin;
    board_begin();
    if (job == 1) measured(n); else descend(n);
    board_end();
  }
  if (job == 3) __builtin_trap();
  while (job == 4) offset = 1;
  board_print_number(-1234567890123);
  return job == 5 ? 3 : 0;
}
"""


def words(*values):
    return np.array(values, np.uint32).tobytes()


@pytest.fixture(scope="module", params=EMULATED)
def firmware(request):
    with boards.built({"main.c": PROGRAM}, request.param, WARNINGS) as built:
        yield built


def test_bytes_go_in_and_out(firmware):
    x = np.float32([0, 1, -2])
    found = firmware.run(words(0) + x.tobytes())
    np.testing.assert_allclose(np.frombuffer(found.output, np.float32), np.exp(x) + 0.5, 1e-6)
    assert found.printed == "-1234567890123"
    assert 300_000 <= firmware.sizes().ram < 302_000


def test_instructions_are_counted_exactly_past_the_wrapping_of_the_clock(firmware):
    turns = [1, 2, 3, 4, 5, 1000, 1_310_719, 1_310_720, 2_048_000, 9_000_001]
    counts = [each.instructions for each in firmware.run(words(1, *turns)).measurements]
    assert [count - counts[0] for count in counts] == [2 * (n - 1) for n in turns]
    assert counts[0] < 16


def test_the_peak_of_the_stack_is_measured(firmware):
    one, five = (each.stack_bytes for each in firmware.run(words(2, 1, 5)).measurements)
    assert 1000 <= one <= 1050
    assert 5000 <= five <= 5250


@pytest.mark.parametrize(
    ("job", "message"),
    [((3,), "fault: the processor took"), ((2, 40), "fault|Lockup"), ((5,), "status 3")],
)
def test_a_failure_ends_the_run(firmware, job, message):
    with pytest.raises(BoardError, match=message):
        firmware.run(words(*job), seconds=30)


@pytest.mark.parametrize("board", EMULATED)
def test_a_program_without_initialised_variables_keeps_its_stack_apart(board):
    text = '#include "board.h"\nint main(void) { board_write("a", 1); board_print_float(-2.03f); }'
    found = boards.run({"main.c": text}, board)
    assert (found.output, found.printed) == (b"a", "-2.0300")


@needs("host")
def test_the_host_runs_cpp_under_sanitizers_and_with_a_time_limit():
    with boards.built({"main.c": PROGRAM}, "host", [*WARNINGS, *SANITIZERS], cpp=True) as built:
        assert built.run(words(0, 0)).output == np.float32(1.5).tobytes()
        with pytest.raises(BoardError, match=r"stopped after 0\.2 s"):
            built.run(words(4), seconds=0.2)


@needs("cortex-m4")
def test_a_program_that_is_too_large_is_explained():
    text = "volatile char large[5 << 20]; int main(void) { return large[0]; }"
    with pytest.raises(BoardError, match=r"1,0\d\d,\d+ bytes more RAM than the emulated cortex-m4"):
        boards.run({"main.c": text}, "cortex-m4")


def test_missing_tools_are_named_with_their_packages(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    both = "arm-none-eabi-gcc and qemu-system-arm.*install gcc-arm-none-eabi .* qemu-system-arm"
    with pytest.raises(NnjaxError, match=both):
        BOARDS["cortex-m0"].require_tools()
