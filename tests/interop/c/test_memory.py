"""The planner never lets a value be overwritten while it is needed, and wastes little."""

import itertools

import numpy as np
import pytest

import nnjax
from nnjax.interop.c import memory
from nnjax.interop.c.export import to_c
from nnjax.interop.c.ir import Buffer, Call, Function, Loop, Overlap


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
            steps.append(Loop("t", 2, random_steps(rng, list(alive), 4, depth + 1)))
            continue
        inputs = [alive[-min(len(alive), rng.geometric(0.5))] for _ in range(rng.integers(1, 3))]
        inputs = [x.part(start := int(rng.integers(2)), x.size - start) for x in inputs]
        y = buffer(int(rng.integers(4, 60)))
        forms = [
            {},
            {"before": int(rng.integers(20))},
            {"is_exact": True},
            {"before": 9, "after": 5},
        ]
        overlaps = [Overlap(y, x, **rng.choice(forms)) for x in inputs if rng.random() < 0.7]
        steps.append(Call("f", [*inputs, y], overlaps))
        alive.append(y)
    return steps


def simulate(arena, steps, owners):
    """Record who wrote each byte, and check that before every read."""
    for step in steps:
        if isinstance(step, Loop):
            simulate(arena, 2 * step.body, owners)
            continue
        *inputs, y = step.arguments
        for x in inputs:
            assert owners[arena.start(x) : arena.start(x) + x.size] == [x.memory] * x.size
            if -y.size < (distance := arena.start(y) - arena.start(x)) < x.size:
                permits = [own for own in step.overlaps if own.input == x]
                assert len(permits) == inputs.count(x)
                for own in permits:
                    is_forwards = distance == 0 if own.is_exact else distance <= -own.before
                    assert distance >= own.after if arena.runs_backwards(own) else is_forwards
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
    assert plan(*chain([400] * 5, before=16, after=16)).size == 400 + 16


def test_values_of_two_wide_types_never_overlap_in_one_call():
    x, y, z = buffer(10, "float32"), buffer(10, "int32"), buffer(10, "int8")
    assert plan(Call("f", [x]), Call("f", [x, y], [Overlap(y, x)])).size == 80
    assert plan(Call("f", [x]), Call("f", [x, z], [Overlap(z, x)])).size == 40


def test_state_comes_first_and_functions_share_the_rest():
    state, x, y = buffer(6, lifetime="state"), buffer(100), buffer(3, "int64")
    arena = memory.plan([Function("f", [], [Call("f", [own, state])], "") for own in (x, y)])
    assert [arena.start(own) for own in (state, x, y)] == [0, 8, 8]
    assert arena.size == 112


def test_thousands_of_calls_get_the_same_plan_each_time():
    def offsets():
        steps = random_steps(np.random.default_rng(0), [buffer(8, lifetime="input")], 2000)
        return list(plan(*steps).offsets.values())

    assert offsets() == offsets()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "in_tflite_micro"),
    [
        ("ad01_int8", 768),
        ("kws_ref_model", 16_000),
        ("pretrainedResnet_quant", 49_152),
        ("person_detect", 55_296),
    ],
)
def test_published_models_waste_nothing(reference, name, in_tflite_micro):
    arena = to_c(nnjax.load(reference / f"reference/tflite/{name}.tflite"), "m").arena
    assert arena.size == arena.lower_bound
