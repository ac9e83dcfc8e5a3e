"""The planner never lets a value be overwritten while it is needed, and wastes little."""

import itertools

import numpy as np
import pytest

import nnjax
from nnjax.interop.c import memory
from nnjax.interop.c.export import to_c
from nnjax.interop.c.ir import Buffer, Call, ForLoop, Function, Overlap
from nnjax.interop.c.moves import plan_with_moves


def plan(*steps):
    return memory.plan([Function("run", [], steps, "")])


def buffer(size, dtype="int8", lifetime="temporary"):
    return Buffer.new("x", dtype, size, lifetime)


def chain(sizes, **overlap):
    buffers = list(map(buffer, sizes))
    pairs = itertools.pairwise(buffers)
    return [Call("f", [x, y], [Overlap(y, x, **overlap)] if overlap else []) for x, y in pairs]


def random_steps(rng, alive, count, depth=0):
    """Calls that read any earlier buffers and write their last argument, some of them in loops."""
    steps = []
    for _ in range(count):
        if depth < 2 and rng.random() < 0.1:
            steps.append(ForLoop("t", 2, random_steps(rng, list(alive), 4, depth + 1)))
            continue
        inputs = [alive[-min(len(alive), rng.geometric(0.5))] for _ in range(rng.integers(1, 3))]
        inputs = [x.part(start := int(rng.integers(2)), x.size - start) for x in inputs]
        y = buffer(int(rng.integers(4, 60)))
        forms = [
            {},
            {"before": int(rng.integers(20))},
            {"is_exact": True},
        ]
        overlaps = [Overlap(y, x, **rng.choice(forms)) for x in inputs if rng.random() < 0.7]
        steps.append(Call("f", [*inputs, y], overlaps))
        alive.append(y)
    return steps


def simulate(arena, steps, owners):
    """Record who wrote each byte, and check that before every read."""
    for step in steps:
        if isinstance(step, ForLoop):
            simulate(arena, 2 * step.body, owners)
            continue
        *inputs, y = step.arguments
        for x in inputs:
            assert owners[arena.start(x) : arena.start(x) + x.size] == [x.memory] * x.size
            if -y.size < (distance := arena.start(y) - arena.start(x)) < x.size:
                permits = [own for own in step.overlaps if own.input == x]
                assert len(permits) == inputs.count(x)
                for own in permits:
                    assert distance == 0 if own.is_exact else distance <= -own.before
        assert arena.start(y) + y.size <= arena.size
        owners[arena.start(y) : arena.start(y) + y.size] = [y.memory] * y.size


def test_random_programs_read_what_they_wrote():
    excess = []
    for rng in map(np.random.default_rng, range(60)):
        x = buffer(30, lifetime="input")
        steps = random_steps(rng, [x], 12)
        arena = plan(*steps)
        owners = [None] * arena.size
        owners[arena.start(x) : arena.start(x) + x.size] = [x.memory] * x.size
        simulate(arena, steps, owners)
        excess.append(arena.size / arena.lower_bound)
    assert min(excess) >= 1
    assert np.mean(excess) < 1.1


def test_a_chain_needs_its_largest_pair_or_with_overlaps_its_largest_buffer():
    sizes = [400, 120, 360, 400, 80, 640, 40]
    assert plan(*chain(sizes)).size == 760
    assert plan(*chain(sizes, before=0)).size == 640
    assert plan(*chain([400] * 5, before=16)).size == 400 + 4 * 16


@pytest.mark.parametrize(("before", "size", "moves"), [(4, 416, 0), (40, 440, 3)])
def test_a_chain_is_moved_back_up_only_if_that_saves_much(before, size, moves):
    (run,), arena = plan_with_moves([Function("run", [], chain([400] * 5, before=before), "")])
    assert (arena.size, len(run.steps) - 4) == (size, moves)


def test_values_of_two_wide_types_never_overlap_in_one_call():
    x, y, z = buffer(10, "float32"), buffer(10, "int32"), buffer(10, "int8")
    assert plan(Call("f", [x]), Call("f", [x, y], [Overlap(y, x)])).size == 80
    assert plan(Call("f", [x]), Call("f", [x, z], [Overlap(z, x)])).size == 40


def test_state_comes_first_and_functions_share_the_rest():
    state, x, y = buffer(6, lifetime="state"), buffer(100), buffer(3, "int64")
    arena = memory.plan([Function("f", [], [Call("f", [own, state])], "") for own in (x, y)])
    assert [arena.start(own) for own in (state, x, y)] == [0, 8, 8]
    assert arena.size == 112


def test_a_thousand_calls_get_the_same_plan_each_time():
    def offsets():
        steps = random_steps(np.random.default_rng(0), [buffer(8, lifetime="input")], 1000)
        return list(plan(*steps).offsets.values())

    assert offsets() == offsets()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "person_detect"]
)
def test_published_models_come_within_a_thousandth_of_the_lower_bound(reference, name):
    arena = to_c(nnjax.load(reference / f"reference/tflite/{name}.tflite"), "m").arena
    assert 1 <= arena.size / arena.lower_bound < 1.001
