"""The integer operators equal each runtime's bit for bit."""

import functools

import jax
import numpy as np
import pytest

from nnjax.errors import NnjaxError
from nnjax.targets.runtimes import TARGETS, find_target
from tests.targets.operator_draws import KINDS, draw
from tests.targets.runners import IN_OWN_PROCESS, in_runtime

ROWS = [
    (name, *key)
    for name, target in TARGETS.items()
    for key, kernel in target.kernels.items()
    if kernel.rule and key[0] != "lstm"  # test_published.py runs that in each runtime
]
OPERATORS = list(dict.fromkeys(row[1] for row in ROWS))


@functools.cache
def drawn(target, *key):
    """Rows with the same rule have the same shapes, so they share one program."""
    kernel = TARGETS[target].kernels[key]
    rng = np.random.default_rng(ROWS.index((target, *key)))
    # A geometry, a clamp and other settings for each type.
    variant = {"int8": 0, "uint8": 1, "int16": 42, "float32": 3}[key[1]]
    kinds = ["same"] if kernel.shares and "pool" not in key[0] else KINDS
    kinds = kinds * (3 if target.endswith("_arm") else 6)  # emulation is slow
    return [
        draw(rng, key, kind, variant, kernel.scales[-1], kernel.multipliers[1]) for kind in kinds
    ]


def accepted(calls, target):
    """The calls whose scales the target takes, each with nnjax's result."""
    pairs = [(call, np.asarray(call(target))) for call in calls if is_accepted(call, target)]
    assert len(pairs) >= 0.8 * len(calls)
    return pairs


def is_accepted(call, target):
    try:
        jax.eval_shape(lambda: call(target))
    except NnjaxError as error:
        assert "requantisation multiplier" in str(error) or "one step of" in str(error)
        return False
    return True


@functools.cache
def all_answers(target):
    """All at once, for a runtime that is slow to start."""
    calls = [call for row in ROWS if row[0] == target for call in drawn(*row)]
    calls = [call for call in calls if is_accepted(call, target)]  # others can abort it
    outputs = in_runtime(target, [call.case for call in calls])
    return {id(call): y for call, y in zip(calls, outputs, strict=True)}


def answers(target, calls):
    if target in IN_OWN_PROCESS:
        return [all_answers(target)[id(call)] for call in calls]
    return in_runtime(target, [call.case for call in calls])


def assert_same(call, found, wanted):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    # A hybrid convolution has the same integer sums, but may scale them in another order.
    is_hybrid = call.case.x.dtype == found.dtype == np.float32
    tolerance = 1e-6 * np.abs(wanted).max() if is_hybrid else 0
    place = f"{call.case.input_quant} to {call.case.output_quant}"
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance, err_msg=place)


@pytest.mark.sweep
@pytest.mark.xdist_group("operators")
@pytest.mark.parametrize("row", ROWS, ids="-".join)
def test_every_row_of_a_table_gives_the_runtimes_bits(row):
    calls, found = zip(*accepted(drawn(*row), row[0]), strict=True)
    expected = answers(row[0], calls)
    for each in zip(calls, found, expected, strict=True):
        assert_same(*each)
    assert max(len(np.unique(y)) for y in expected) > 20


@pytest.mark.sweep
@pytest.mark.parametrize("operator", OPERATORS)
def test_scales_may_be_constant_or_mapped_under_jit(operator):
    """XLA folds constants, and `vmap` meets the 64-bit steps after they were traced."""
    target, *key = next(row for row in ROWS if row[1] == operator)
    calls = [call for call, _ in accepted(drawn(target, *key), target)][1:3]
    function, runtime = calls[0].function, find_target(target)
    stacked = jax.tree.map(lambda *a: np.stack(a), *[(c.case.x, *c.numbers) for c in calls])

    @jax.jit
    def both(x, stacked):
        mapped = jax.vmap(lambda *arguments: function(*arguments, runtime))(*stacked)
        return function(x, *calls[0].numbers, runtime), *mapped

    expected = answers(target, calls)
    for found, wanted in zip(both(calls[0].case.x, stacked), expected[:1] + expected, strict=True):
        assert_same(calls[0], found, wanted)


@pytest.mark.sweep
@pytest.mark.parametrize("operator", OPERATORS)
def test_without_a_target_results_are_within_a_step_of_the_reference(operator):
    key = next(row[1:] for row in ROWS if row[:2] == ("litert_reference", operator))
    for call in drawn("litert_reference", *key)[: len(KINDS) - 1]:
        own, reference = (np.float32(call(target)) for target in (None, "litert_reference"))
        if operator == "log_softmax":  # the reference saturates from -15.5 on, and not from -16
            own = np.where((reference == -128) & (own <= -119), reference, own)
        assert np.abs(own - reference).max() <= 1


@pytest.mark.sweep
@pytest.mark.parametrize("scales", ["per_tensor", "per_unit"])
@pytest.mark.parametrize("target", ["litert", "litert_arm", "litert_reference"])
def test_a_hybrid_convolution_quantises_whole_images(target, scales):
    rng, key = np.random.default_rng(0), ("convolution", "float32", "hybrid_int8")
    calls = [draw(rng, key, kind, 0, scales) for kind in KINDS]
    for call, wanted in zip(calls, in_runtime(target, [c.case for c in calls]), strict=True):
        assert_same(call, call(target), wanted)
