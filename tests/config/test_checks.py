import subprocess
import sys

import pytest

from nnjax import NnjaxError
from nnjax.config.load import read_config
from nnjax.nn.serialization import from_settings
from tests.support import ROOT

DIGITS = ROOT / "configs/digits.toml"
MISTAKES = {
    "train.epohcs=3": "Did you mean 'epochs'?",
    "train.epochs=many": "train.epochs is 'many'",
    "train.loss=crossentropy": "Did you mean 'cross_entropy'?",
    "train.precision=flaot16": "Did you mean 'float16'?",
    "optimizer.type=adamm": "Did you mean 'adam'?",
    "optimizer.momentum=0.9": "adam has no key 'momentum'",
    "optimizer.schedule=cosin": "Did you mean 'cosine'?",
    "model.function=net.py:build": "[model] has layers and function",
    "model.up_to=head": "model.up_to cuts the model in model.load",
    "model.layers.0.type=dense": "layers[0]: unknown layer type 'dense'",
    "model.layers.0.shap=3": "Did you mean 'shape'?",
    "model.layers=[{type='add',activation='rleu'}]": "Did you mean 'relu'?",
    "data.train=nowhere.csv": "nowhere.csv: no such file",
}
WITHOUT_JAX = """
import contextlib, sys
sys.modules["jax"] = None
from nnjax.cli import main

config, *mistakes = sys.argv[1:]
for mistake in mistakes:
    for command in (["train", "--out", "run"], ["plan"], ["inspect"]):
        with contextlib.suppress(SystemExit):
            main([*command, config, "--set", mistake])
"""


def test_mistakes_are_reported_without_jax(tmp_path):
    program = [sys.executable, "-c", WITHOUT_JAX, DIGITS, *MISTAKES]
    errors = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True).stderr
    expected = [message for message in MISTAKES.values() for _ in range(3)]
    for line, message in zip(errors.splitlines(), expected, strict=True):
        assert line.startswith(f"error: {DIGITS}: ")
        assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "layer"),
    [
        ("{type='conv',filters=2}", {"type": "conv", "filters": 2}),
        (
            "{type='time_distributed',layer={type='dropout',p=1}}",
            {"type": "time_distributed", "layer": {"type": "dropout", "p": 1}},
        ),
    ],
)
def test_a_layers_mistake_reads_as_the_library_words_it(text, layer):
    with pytest.raises(NnjaxError) as early:
        read_config(DIGITS, [f"model.layers=[{text}]"])
    with pytest.raises(NnjaxError) as late:
        from_settings({"type": "sequential", "layers": [layer]})
    assert str(early.value) == f"{DIGITS}: model: {late.value}"
