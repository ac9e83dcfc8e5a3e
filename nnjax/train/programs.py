"""Compiled programs that can also say, from shapes alone, how much memory they hold."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

# On a GPU, autotuning and atomic additions would give a resumed run other bits than an unbroken
# one. Other backends ignore the option.
DETERMINISTIC: dict[str, Any] = {"xla_gpu_deterministic_ops": True}


@dataclasses.dataclass(frozen=True)
class Program:
    """A function whose first argument is static.

    Attributes:
        donated: The arguments whose buffers it takes over.
        recomputes: Whether it computes some values twice on purpose.
    """

    function: Callable[..., Any]
    donated: tuple[int, ...] = ()
    recomputes: bool = False

    def __call__(self, static: Any, *arguments: Any) -> Any:
        return _compiled(self)(static, *arguments)

    def held_bytes(self, static: Any, *shapes: Any) -> int:
        """What XLA sets aside for it: arguments, results and temporaries."""
        return _held_bytes(self, static, hashable(shapes))


def hashable(shapes: Any) -> tuple[Any, tuple[Any, ...]]:
    leaves, structure = jax.tree.flatten(shapes)
    return structure, tuple(leaves)


def bytes_held_by(compiled: Any) -> int:
    # `peak_memory_in_bytes` leaves out temporaries on the CPU.
    used = compiled.memory_analysis()
    outputs = used.output_size_in_bytes - used.alias_size_in_bytes
    return used.argument_size_in_bytes + outputs + used.temp_size_in_bytes


@functools.cache
def _compiled(program: Program, only_to_measure: bool = False) -> Any:
    # XLA's default of 256 bits leaves half of an AVX-512 unit idle in the optimiser's loops.
    options = DETERMINISTIC | {"xla_cpu_prefer_vector_width": 512}
    if program.recomputes and jax.default_backend() == "cpu":
        # This pass drops `jax.checkpoint`'s barriers so early that XLA keeps the first results.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    if only_to_measure:
        options["xla_backend_optimization_level"] = 0  # which changes no buffer
    return jax.jit(
        program.function,
        static_argnums=0,
        donate_argnums=program.donated,
        keep_unused=True,
        compiler_options=options,
    )


@functools.lru_cache(maxsize=256)
def _held_bytes(program: Program, static: Any, shapes: Any) -> int:
    structure, leaves = shapes
    lowered = _compiled(program, True).lower(static, *structure.unflatten(leaves))
    return bytes_held_by(lowered.compile())
