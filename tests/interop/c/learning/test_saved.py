"""Saving and restoring, and the errors that must change nothing."""

import dataclasses
import struct
import zlib

import numpy as np
import pytest

import nnjax
from nnjax.interop.c import boards
from nnjax.interop.c.harness import Verb, harness_files, run_commands
from tests.interop.c.learning.cases import MOMENTUM, SGD, Case, dense
from tests.interop.c.toolchains import needs
from tests.support import assert_identical

pytestmark = needs("host")

RESET, SAVE = (Verb.RESET,), (Verb.SAVE,)
BASE = Case(dense(), (5,), {"head": "all", "hidden/weight": "units 2:4"})


def nudged(model, *_):
    return nnjax.load_weights(model, {"first/bias": np.ones(8)}, only="first/bias")


CASES = {
    "base": BASE,
    "with_sgd": dataclasses.replace(BASE, optimizer=SGD),
    "other_part": dataclasses.replace(BASE, learn={"head": "all", "hidden/weight": "units 3:5"}),
    "other_model": dataclasses.replace(BASE, convert=nudged),
    "regression": dataclasses.replace(BASE, loss="mse"),
    "binary": dataclasses.replace(BASE, loss="binary_cross_entropy"),
    "momentum": Case(dense(), (5,), {"head": "biases"}, MOMENTUM | {"learning_rate": 9}, "mse"),
}


@pytest.fixture(scope="module")
def board():
    """Run commands on one of the models. Users' flags must not remove the checks for NaN."""
    models = {name: case.generated(name) for name, case in CASES.items()}
    flags = [*boards.WARNINGS, "-Og", "-ffast-math"]
    with boards.built(harness_files(list(models.values())), "host", flags) as firmware:

        def run(name, *commands):
            jobs = [(model, commands if own == name else ()) for own, model in models.items()]
            return run_commands(firmware, jobs)[list(models).index(name)]

        yield run


@pytest.fixture(scope="module")
def saved(board):
    return board("base", RESET, *BASE.lessons[:10], SAVE)[-1].value


def sealed(body):
    return body + struct.pack("<I", zlib.crc32(body))


def test_the_bytes_have_the_documented_format(saved):
    values, learnt = 3 + 7 * 3 + 8 * 2, nnjax.load_weights(BASE.model, saved).params
    assert struct.unpack_from("<4s4I", saved) == (b"NNJL", 1, len(saved), 2, 10)
    assert struct.unpack_from("<10I", saved, 28) == (3, 2, 0, 0, 3, 0, 0, 5, 2, 4)
    assert len(saved) == 68 + 4 * 3 * values + 4
    assert saved == sealed(saved[:-4])
    parts = learnt["head"]["bias"], learnt["head"]["weight"], learnt["hidden"]["weight"][:, 2:4]
    assert saved[68:][: 4 * values] == b"".join(np.asarray(x, "<f4").tobytes() for x in parts)


def test_a_restored_board_goes_on_as_if_it_had_never_stopped(board, saved):
    restored = board("base", (Verb.RESTORE, saved + b"\xff" * 99), *BASE.lessons[10:20], SAVE)
    assert restored[-1].value == board("base", RESET, *BASE.lessons[:20], SAVE)[-1].value


def test_reset_forgets(board):
    _, start, *_, again = board("base", RESET, SAVE, *BASE.lessons[:3], RESET, SAVE)
    assert again.value == start.value
    assert_identical(nnjax.load_weights(BASE.model, start.value).params, BASE.model.params)


def test_another_optimiser_takes_the_weights(board, saved):
    *_, taken = board("with_sgd", (Verb.RESTORE, saved), SAVE)
    *_, back = board("base", (Verb.RESTORE, taken.value), SAVE)
    assert_identical(*(nnjax.load_weights(BASE.model, x).params for x in (back.value, saved)))
    assert not any(back.value[16:20] + back.value[68 + 4 * 40 : -4])


def test_nothing_works_before_reset(board):
    replies = board("base", (Verb.RUN, BASE.x[0]), BASE.lessons[0], SAVE)
    assert [reply.error for reply in replies] == ["not_reset"] * 3


def assert_refused(board, name, commands, error):
    start = RESET, *CASES[name].lessons[:2], SAVE
    _, _, _, before, *refused, after = board(name, *start, *commands, SAVE)
    assert [reply.error for reply in refused] == [error] * len(commands)
    assert after.value == before.value


def test_torn_and_damaged_bytes_are_refused(board, saved):
    flipped = [saved[:i] + bytes([saved[i] ^ 1]) + saved[i + 1 :] for i in range(len(saved))]
    torn = [saved[:n].ljust(size, b"\xff") for n in (0, 11, 70, 300) for size in (0, len(saved))]
    assert_refused(board, "base", [(Verb.RESTORE, x) for x in flipped + torn], "damaged")
    for content in flipped + torn:
        with pytest.raises(nnjax.NnjaxError, match=r"damaged|not the bytes"):
            nnjax.load_weights(BASE.model, content)


@pytest.mark.parametrize("name", ["other_part", "other_model"])
def test_the_bytes_of_another_model_or_part_are_refused(board, saved, name):
    assert_refused(board, name, [(Verb.RESTORE, saved)], "other_model")


def test_a_newer_format_is_refused(board, saved):
    newer = sealed(saved[:4] + struct.pack("<I", 2) + saved[8:-4])
    assert_refused(board, "base", [(Verb.RESTORE, newer)], "other_model")
    with pytest.raises(nnjax.NnjaxError, match="newer nnjax"):
        nnjax.load_weights(BASE.model, newer)


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("base", [-1, -2, 3, 2**31 - 1]),
        ("regression", [[0, np.nan, 0], [0, 0, np.inf]]),
        ("binary", [[0, 2, 1], [0, 1, -0.5], [np.nan, 0, 0], [-1, -1, -1]]),
    ],
)
def test_a_bad_label_changes_nothing(board, name, labels):
    assert_refused(board, name, [(Verb.LEARN, BASE.x[0], y) for y in labels], "bad_label")


def test_a_non_finite_input_or_gradient_changes_nothing(board):
    inputs = [[0, 0, 0, 0, np.nan], [-np.inf, 0, 0, 0, 0], 1e30 * BASE.x[0]]
    assert_refused(board, "regression", [(Verb.LEARN, x, [0, 0, 0]) for x in inputs], "not_finite")


@pytest.mark.parametrize(("name", "label"), [("regression", 1e25), ("momentum", 1e38)])
def test_a_finite_gradient_whose_moment_or_update_overflows_changes_nothing(board, name, label):
    assert_refused(board, name, [(Verb.LEARN, 0 * BASE.x[0], [0, 0, label])], "not_finite")


def test_a_file_of_the_bytes_loads_in_every_way(saved, tmp_path, cli):
    (file := tmp_path / "dump.bin").write_bytes(saved + b"\xff" * 30)
    nnjax.export(BASE.model, source := tmp_path / "m.safetensors")
    cli("export", source, tmp_path / "learnt.safetensors", "--weights", file)
    expected = nnjax.load_weights(nnjax.learner(BASE.model, BASE.learn), saved)
    for model in (nnjax.load(source, weights=file), nnjax.load(tmp_path / "learnt.safetensors")):
        assert_identical(model.params, expected.params)
    for other in (CASES["other_model"].model, BASE.model.up_to("first")):
        with pytest.raises(
            nnjax.NnjaxError, match=r"dump\.bin: these values were learnt by another"
        ):
            nnjax.load_weights(other, file)
