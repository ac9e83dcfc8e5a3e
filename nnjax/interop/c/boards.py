"""Compiling C for the host or a microcontroller, and running it there or under QEMU.

A program talks to the outside through `firmware/board.h`: bytes in, bytes out, and measurements.
"""

import contextlib
import dataclasses
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnjax.errors import NnjaxError, listing, require_choice

WARNINGS = ("-Wall", "-Wextra", "-pedantic", "-Werror")
SANITIZERS = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all", "-g")

# Strict C99 forbids fused multiply-adds, which the default dialect of users' compilers allows.
_COMMON_FLAGS = ("-O2", "-ffp-contract=fast", "-ffunction-sections", "-fdata-sections")
_AS_C, _AS_CPP = ("-std=c99",), ("-x", "c++", "-std=c++11", "-fno-exceptions", "-fno-rtti")
# The start-up code turns time into instructions, and relies on this shift.
_EMULATOR_FLAGS = (
    *("-nodefaults", "-nic", "none", "-display", "none", "-icount", "shift=8"),
    *("-chardev", "stdio,id=text", "-semihosting-config", "enable=on,target=native,chardev=text"),
)
_COMPILING_SECONDS = 600
_LONGEST_MESSAGE = 4000


class BoardError(NnjaxError):
    """A program did not compile, did not fit, failed or ran out of time."""


class Tool(NamedTuple):
    """A program with its first arguments, and the Debian packages that provide it."""

    command: tuple[str, ...]
    packages: str

    @property
    def is_installed(self) -> bool:
        return shutil.which(self.command[0]) is not None


def missing_tools(tools: Sequence[Tool], purpose: str) -> str:
    """A message that names these tools, and says how to install them."""
    names, verb = " and ".join(tool.command[0] for tool in tools), "are" if tools[1:] else "is"
    return f"{purpose} needs {names}, which {verb} not installed. {_how_to_install(tools)}"


def _how_to_install(tools: Sequence[Tool]) -> str:
    return f"On Debian or Ubuntu, run: sudo apt install {' '.join(t.packages for t in tools)}"


@dataclasses.dataclass(frozen=True)
class Board:
    """A processor, with the tools that compile for it and emulate it. The host has no emulator."""

    name: str
    compiler: Tool
    emulator: Tool | None = None
    processor_file: str = ""
    has_fpu: bool = True

    @property
    def missing(self) -> list[Tool]:
        return [tool for tool in (self.compiler, self.emulator) if tool and not tool.is_installed]

    def require_tools(self) -> None:
        if self.missing:
            raise NnjaxError(missing_tools(self.missing, f"running C on {self.name}"))

    def support_files(self) -> dict[str, str]:
        """The start-up code and linker scripts, by file name."""
        emulated = ("emulated.c", self.processor_file, f"{self.name}.ld", "sections.ld")
        names = ("board.h", *(emulated if self.emulator else ("host.c",)))
        return {name: firmware_file(name) for name in names}

    def compile_command(self, sources: Sequence[str], flags: Sequence[str] = _AS_C) -> list[str]:
        """The command that makes `firmware.elf`, in a folder that holds the support files."""
        bare = ("-nostartfiles", "-Wl,--gc-sections", "-T", f"{self.name}.ld")
        linking = (*(bare if self.emulator else ()), "-lm", "-o", "firmware.elf")
        return [*self.compiler.command, *_COMMON_FLAGS, *flags, *sources, *linking]

    def run_command(self) -> list[str]:
        if self.emulator is None:
            return ["./firmware.elf"]
        return [*self.emulator.command, *_EMULATOR_FLAGS, "-kernel", "firmware.elf"]


def _cortex(name: str, floats: str, *machine: str) -> Board:
    compiler = ("arm-none-eabi-gcc", f"-mcpu={name}", "-mthumb", f"-mfloat-abi={floats}")
    return Board(
        name,
        Tool(compiler, "gcc-arm-none-eabi libnewlib-arm-none-eabi"),
        Tool(("qemu-system-arm", "-machine", *machine), "qemu-system-arm"),
        "cortex_m.h",
        has_fpu=floats == "hard",
    )


_MORE_MEMORY = (
    "-global",
    "nrf51-soc.flash-size=0x1000000",
    "-global",
    "nrf51-soc.sram-size=0x1000000",
)
_RISCV = ("riscv64-unknown-elf-gcc", "-march=rv32imac", "-mabi=ilp32", "--specs=picolibc.specs")

BOARDS = {
    board.name: board
    for board in (
        Board("host", Tool(tuple(shlex.split(os.environ.get("CC", ""))) or ("cc",), "gcc")),
        _cortex("cortex-m0", "soft", "microbit", *_MORE_MEMORY),
        _cortex("cortex-m4", "hard", "mps2-an386"),
        _cortex("cortex-m55", "hard", "mps3-an547"),
        Board(
            "riscv32",
            Tool(_RISCV, "gcc-riscv64-unknown-elf picolibc-riscv64-unknown-elf"),
            Tool(("qemu-system-riscv32", "-machine", "virt", "-bios", "none"), "qemu-system-misc"),
            "riscv.h",
            has_fpu=False,
        ),
    )
}


class Measurement(NamedTuple):
    """The code between a `board_begin()` and its `board_end()`. On the host, both are 0."""

    instructions: int
    stack_bytes: int


class BoardRun(NamedTuple):
    """What a program gave to `board_write`, what it measured, and what it printed."""

    output: bytes
    measurements: list[Measurement]
    printed: str


class LinkedSizes(NamedTuple):
    """The bytes of a linked program. `ram` is its variables, without the stack."""

    code: int
    constants: int
    ram: int

    @property
    def flash(self) -> int:
        return self.code + self.constants


@dataclasses.dataclass(frozen=True)
class Firmware:
    """A program that `built` has linked, as `firmware.elf` in `folder`."""

    board: Board
    folder: Path

    def run(self, data: bytes = b"", seconds: float = 120) -> BoardRun:
        """Run the program, with `data` for `board_read`.

        Raises:
            BoardError: On a fault, at the time limit, or if `main` does not return 0.
        """
        self.board.require_tools()
        results = [self.folder / "output.bin", self.folder / "measurements.bin"]
        for path in results:
            path.write_bytes(b"")
        (self.folder / "input.bin").write_bytes(data)
        printed = _call(self.board.run_command(), self.folder, seconds, f"on {self.board.name}")
        output, counts = (path.read_bytes() for path in results)
        pairs = np.frombuffer(counts, np.uint64).reshape(-1, 2).tolist()
        return BoardRun(output, [Measurement(*pair) for pair in pairs], printed)

    def sizes(self) -> LinkedSizes:
        """The sizes of the whole program, with its start-up code."""
        program = re.sub(r"g?cc$", "size", self.board.compiler.command[0])
        table = _call([program, "-A", "firmware.elf"], self.folder, 60, "measuring the firmware")
        found = {name: int(size) for name, size in re.findall(r"(?m)^\.(\S+) +(\d+)", table)}

        def total(*sections: str) -> int:
            return sum(found.get(section, 0) for section in sections)

        code = total("vectors", "text", "ARM.exidx")
        return LinkedSizes(code, total("rodata", "data"), total("data", "bss"))


def board_named(name: str) -> Board:
    require_choice("board", name, BOARDS)
    return BOARDS[name]


def microcontroller_named(name: str) -> Board:
    board = board_named(name)
    if board.emulator is None:
        others = listing(own.name for own in BOARDS.values() if own.emulator)
        raise NnjaxError(f"the {name} is no microcontroller. Choose from: {others}.")
    return board


def firmware_file(name: str) -> str:
    return (resources.files("nnjax.interop.c") / "firmware" / name).read_text("utf-8")


@contextlib.contextmanager
def built(
    files: Mapping[str, str], board: str = "host", flags: Sequence[str] = (), *, cpp: bool = False
) -> Iterator[Firmware]:
    """Compile and link a program in a temporary folder.

    Args:
        files: Text by file name. Each `.c` is compiled, and one of them has `int main(void)`.
        board: A key of `BOARDS`.
        flags: More flags, such as `WARNINGS`, `SANITIZERS` or `-Os`. The default is `-O2`.
        cpp: Compile as C++ instead of C99.
    """
    chosen = board_named(board)
    with _folder_of({**chosen.support_files(), **files}) as folder:
        yield _link(chosen, folder, [*(_AS_CPP if cpp else _AS_C), *flags])


def run(
    files: Mapping[str, str],
    board: str = "host",
    data: bytes = b"",
    flags: Sequence[str] = (),
    *,
    cpp: bool = False,
    seconds: float = 120,
) -> BoardRun:
    """Build a program and run it once. See `built` and `Firmware.run`."""
    board_named(board).require_tools()
    with built(files, board, flags, cpp=cpp) as firmware:
        return firmware.run(data, seconds)


def linked_sizes(
    files: Mapping[str, str], board: str, functions: Sequence[str], flags: Sequence[str] = ()
) -> LinkedSizes:
    """What `functions` add to a firmware: they and all that they call, in the libraries too."""
    chosen = board_named(board)
    scripts = {name: text for name, text in chosen.support_files().items() if name.endswith(".ld")}
    roots = [f"-Wl,--entry={functions[0]}", *(f"-Wl,--require-defined={f}" for f in functions)]
    with _folder_of({**scripts, **files}) as folder:
        return _link(chosen, folder, [*_AS_C, *roots, *flags]).sizes()


@contextlib.contextmanager
def _folder_of(files: Mapping[str, str]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="nnjax-") as name:
        for file, text in files.items():
            Path(name, file).parent.mkdir(exist_ok=True)
            Path(name, file).write_text(text, "utf-8")
        yield Path(name)


def _link(board: Board, folder: Path, flags: Sequence[str]) -> Firmware:
    if not board.compiler.is_installed:
        raise NnjaxError(missing_tools([board.compiler], f"compiling for {board.name}"))
    sources = sorted(f"./{path.relative_to(folder)}" for path in folder.rglob("*.c"))
    command = board.compile_command(sources, flags)
    try:
        _call(command, folder, _COMPILING_SECONDS, f"compiling for {board.name}")
    except BoardError as error:
        if full := re.search(r"region .(\w+). overflowed by (\d+) bytes", str(error)):
            memory = {"FLASH": "flash"}.get(full[1], full[1])
            raise BoardError(
                f"the program needs {int(full[2]):,} bytes more {memory} than the emulated "
                f"{board.name} has. Make the model smaller, or run it on the host."
            ) from None
        if re.search(r"(std\w+|string|math)\.h: No such|cannot find -l|\.specs", str(error)):
            raise NnjaxError(
                f"{board.compiler.command[0]} has no C library. {_how_to_install([board.compiler])}"
            ) from None
        raise
    return Firmware(board, folder)


def _call(command: Sequence[str], folder: Path, seconds: float, place: str) -> str:
    """Run a command to its end, and return what it printed."""
    # Nothing here allocates, and the leak checker does not work in every container.
    environment = {**os.environ, "LC_ALL": "C", "ASAN_OPTIONS": "detect_leaks=0"}
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise BoardError(f"{place}: {command[0]} was stopped after {seconds:g} s.") from None
    except OSError as error:
        raise BoardError(f"{place}: {command[0]} could not be run: {error.strerror}.") from None
    # QEMU remarks on each board's network controller, which nothing here uses.
    printed = re.sub(
        r"(?m)^.*warning: nic .* has no peer\n", "", done.stdout.decode(errors="replace")
    )
    if status := done.returncode:
        ending = f"status {status}" if status > 0 else signal.strsignal(-status)
        raise BoardError(
            f"{place}: {command[0]} ended with {ending}.\n{printed[:_LONGEST_MESSAGE]}"
        )
    return printed
