import dataclasses
import inspect

import pytest

import nnjax
from nnjax.train.options import FitOptions, parse_budget


@pytest.mark.parametrize("function", [nnjax.fit, nnjax.plan, nnjax.make_step])
def test_each_keyword_is_an_option_with_the_same_default(function):
    defaults = {field.name: field.default for field in dataclasses.fields(FitOptions)}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            is_required = parameter.default is parameter.empty
            assert defaults[name] == (dataclasses.MISSING if is_required else parameter.default)


def test_internal_options_are_not_taken_from_users():
    with pytest.raises(nnjax.NnjaxError, match="data_rules"):
        nnjax.plan(None, None, loss="mse", optimizer=None, data_rules=1)


def test_sizes():
    sizes = {"2MiB": 2**21, " 1.5 gb": 15 * 10**8, "64KB": 64000, "100": 100, 2e3: 2000}
    sizes |= {"1_000 B": 1000, "6.5KiB": 6656, "1GiB": 2**30, "3MB": 3 * 10**6}
    assert {text: parse_budget(text) for text in sizes} == sizes
    for unreadable in ["", "MiB", "1,5MiB", "-1", 0, True, float("nan"), "2 mibs", "8Mbit", [1]]:
        with pytest.raises(nnjax.NnjaxError, match="budget is"):
            parse_budget(unreadable)
