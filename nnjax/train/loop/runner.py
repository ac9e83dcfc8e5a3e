"""Compiling and dispatching training steps, and measuring the memory that they take."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

from nnjax.data.dataset import Batch, resized
from nnjax.data.feed import Feed
from nnjax.data.feed.arrays import ArrayFeed
from nnjax.data.feed.blocks import Block, Steps, batch_at
from nnjax.distributed.devices import Devices, bytes_per_device
from nnjax.jit_cache import jit_cache
from nnjax.nn.task import Task
from nnjax.train.metrics import metric_columns, run_steps
from nnjax.train.step.step import TrainState, TrainStep, with_task

# On a GPU, autotuning and atomic additions would give a resumed run other bits than an unbroken
# one. Other backends ignore the option.
DETERMINISTIC: dict[str, Any] = {"xla_gpu_deterministic_ops": True}
UNOPTIMIZED: dict[str, Any] = {"xla_backend_optimization_level": 0}


@dataclasses.dataclass(frozen=True)
class Runner:
    """Runs many steps in one dispatch, on a block of batches that is on the accelerator.

    Attributes:
        data: The `data_key` of the run's feed.
    """

    step: TrainStep
    data: Hashable

    @property
    def devices(self) -> Devices:
        return self.step.placement.devices

    def __call__(self, state: TrainState, steps: Steps) -> tuple[TrainState, Any]:
        """Run the steps, and give the next state and a table of their metrics."""
        stepped, table = self._run(with_task(state, Task()), steps)
        return with_task(stepped, state.model.task), table

    def _run(self, state: TrainState, steps: Steps) -> tuple[TrainState, Any]:
        return self._many(self.step, state, steps)

    @property
    def _many(self) -> "JitProgram":
        return JitProgram(_many_steps, (1,), data=self.data)

    def peak_bytes(self, state: TrainState, batch: Batch, block: Block) -> int:
        """The memory of one step, from shapes. The other batches in `block` do not count."""
        held = self._many.memory_bytes(self.step, state, Steps(block, 0, 1))
        own = resized(batch, self.devices.rows_per_device(batch.size))
        return max(held - bytes_per_device(block), bytes_per_device((state, own)))

    def batch_at(self, block: Block, step: int) -> Batch:
        return batch_at(block, step, self.devices)

    def gradients(self, state: TrainState, batch: Batch) -> tuple[Any, Any]:
        """Compute one batch's gradients and metrics, as unsharded arrays."""
        if self.devices.mesh is None:
            return _gradients(self.step, state, batch)
        found = JitProgram(_gradients, data=self.data)(
            self.step, state, self.devices.replicate(batch)
        )
        return self.devices.uncommit(found)

    def for_scoring(self, epoch: Iterator[Steps]) -> Iterator[Steps]:
        """Cut validation batches to the memory that this runner may use."""
        return epoch


@dataclasses.dataclass(frozen=True)
class JitProgram:
    """A jitted function of a step or an objective, that can report the memory it needs.

    Attributes:
        donated: The arguments whose buffers it takes over.
        recomputes: Whether it computes some values twice on purpose.
        data: A `data_key`. Programs are freed by this and the structure of their first argument.
    """

    function: Callable[..., Any]
    donated: tuple[int, ...] = ()
    recomputes: bool = False
    data: Hashable = None

    def __call__(self, step: Any, *arguments: Any) -> Any:
        return self.jitted(step)(step, *arguments)

    def jitted(self, step: Any) -> Any:
        cache = _programs(self.function, self.donated, self.recomputes)
        return cache(jax.tree.structure(step), self.data)

    def memory_bytes(self, step: Any, *shapes: Any) -> int:
        """The bytes that XLA allocates for arguments, results and temporaries."""
        return _memory_bytes(self, as_hashable((jax.tree.map(_shape_of, step), *shapes)))


def data_key(feed: Feed) -> Hashable:
    """Identify the shapes of a feed of arrays. An iterable has None, as its shapes may vary."""
    if not isinstance(feed, ArrayFeed):
        return None
    return feed.first.examples.size, as_hashable(feed.batch_like())


def as_hashable(shapes: Any) -> tuple[Any, tuple[Any, ...]]:
    """Flatten a pytree of shapes so that it can be a cache key."""
    leaves, structure = jax.tree.flatten(shapes)
    return structure, tuple(leaves)


def compiled_bytes(compiled: Any) -> int:
    """The bytes of a compiled program's arguments, results and temporaries."""
    # `peak_memory_in_bytes` leaves out temporaries on the CPU.
    used = compiled.memory_analysis()
    outputs = used.output_size_in_bytes - used.alias_size_in_bytes
    return used.argument_size_in_bytes + outputs + used.temp_size_in_bytes


def _many_steps(step: TrainStep, state: TrainState, steps: Steps) -> Any:
    state, table = run_steps(step, state, steps, metric_columns(step.objective))
    return step.placement.constrain(state), step.placement.devices.constrain_replicated(table)


def _gradients(step: TrainStep, state: TrainState, batch: Batch) -> Any:
    return step.gradients(state, batch)[:2]


def _shape_of(value: Any) -> jax.ShapeDtypeStruct:
    own = jax.typeof(value)
    return jax.ShapeDtypeStruct(own.shape, own.dtype, weak_type=own.weak_type)


@functools.cache
def _programs(function: Callable[..., Any], donated: tuple[int, ...], recomputes: bool) -> Any:
    # XLA's default of 256 bits leaves half of an AVX-512 unit idle in the optimiser's loops.
    options = DETERMINISTIC | {"xla_cpu_prefer_vector_width": 512}
    if recomputes and jax.default_backend() == "cpu":
        # This pass drops `jax.checkpoint`'s barriers so early that XLA keeps the first results.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    return jit_cache(donate_argnums=donated, keep_unused=True, compiler_options=options)(function)


@functools.lru_cache(maxsize=64)
def _memory_bytes(program: JitProgram, shapes: Any) -> int:
    structure, leaves = shapes
    step, *arguments = structure.unflatten(leaves)
    lowered = program.jitted(step).lower(step, *arguments)
    return compiled_bytes(lowered.compile(UNOPTIMIZED))  # which changes no buffer
