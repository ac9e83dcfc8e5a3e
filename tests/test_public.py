"""No public name, argument, flag or key disappears, and nothing optional becomes required."""

import pytest

from tests import public


def test_all_that_was_released_is_still_there():
    gone = public.broken(public.released(), public.current())
    assert not gone, "\n".join(["Users rely on these. Bring them back:", *gone])


def test_all_that_is_new_is_recorded():
    new = sorted(public.unrecorded(public.released(), public.current()))
    assert not new, "\n".join(
        ["If these are to stay for good, run `python -m tests.public`:", *new]
    )


@pytest.mark.parametrize(
    ("later", "gone"),
    [
        (lambda x, rate=1, more=2, *, seed=0: 0, []),
        (lambda x=0, rate=1, seed=0: 0, []),
        (lambda x, rate=1: 0, ["f takes seed"]),
        (lambda x, *, rate=1, seed=0: 0, ["f takes rate at 1"]),
        (lambda x, more=2, rate=1, *, seed=0: 0, ["f takes rate at 1"]),
        (lambda x, rate, *, seed=0: 0, ["f needs x"]),
        (lambda x, rate=1, *, seed=0, more: 0, ["f needs x"]),
    ],
)
def test_only_a_change_that_breaks_a_call_is_noticed(later, gone):
    promised = set(public.python_facts("f", lambda x, rate=1, *, seed=0: 0))
    assert public.broken(promised, set(public.python_facts("f", later))) == gone
