"""Saving and then loading changes no output, whatever the network and its format."""

import pytest

import nnjax
from tests.properties.compressed_networks import CASES, networks
from tests.support import assert_identical


@pytest.mark.sweep
@pytest.mark.parametrize("case", CASES, ids=str)
def test_no_output_changes(case, tmp_path):
    for model, x in networks(case):
        for file in (tmp_path / "m.safetensors", tmp_path / "m.gguf"):
            nnjax.export(model, file)
            loaded = nnjax.load(file)
            assert_identical(loaded(x), model(x))
            assert_identical(loaded, model)
