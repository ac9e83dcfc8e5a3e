"""The distilgpt2 example: its model against plain JAX, and its figures on the published weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.pretrained import plain_loss
from examples import distilgpt2 as example
from tests.support import assert_close, normal, quick_jit

# In plain JAX: as published, and with the matrices encoded by the `gguf` package and decoded again.
FLOAT32_LOSS, Q4_0_LOSS = 4.448, 4.482
FLOAT32_BYTES = 4 * 6 * 12 * 768**2


@pytest.mark.accuracy
def test_the_model_is_the_published_one(reference):
    _, held_out = example.tokens_of(reference / "data/tinyshakespeare.txt")
    weights = example.published_weights()
    lora = example.new_lora(weights, np.random.default_rng(0))
    assert example.score(lora, weights, held_out) == pytest.approx(FLOAT32_LOSS, abs=0.001)


@pytest.mark.accuracy
def test_the_published_model_learns_shakespeare(reference, capsys):
    example.main(reference / "data/tinyshakespeare.txt")
    printed = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert int(printed["bytes of the matrices"]) <= FLOAT32_BYTES / 7
    assert float(printed["loss before"]) == pytest.approx(Q4_0_LOSS, abs=0.02)
    assert float(printed["loss after"]) <= 4.03


@pytest.mark.slow
def test_a_small_model_has_the_loss_and_gradients_of_plain_jax(monkeypatch):
    for name, value in {"LAYERS": 1, "HEADS": 2, "MATRICES": example.MATRICES[:4]}.items():
        monkeypatch.setattr(example, name, value)
    shapes = dict(zip(example.MATRICES, [(32, 96), (32, 32), (32, 128), (128, 32)], strict=True))
    shapes |= {
        "wte": (50, 32),
        "wpe": (16, 32),
        "h.0.ln_1": (32,),
        "h.0.ln_2": (32,),
        "ln_f": (32,),
    }
    weights = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        weights[f"{name}.weight"] = jnp.asarray(0.3 * normal(*shape, seed=seed))
        weights[f"{name}.bias"] = jnp.asarray(0.1 * normal(shape[-1], seed=seed + 100))
    rng = np.random.default_rng(0)
    lora = jax.tree.map(lambda a: 0.1 * normal(*a.shape), example.new_lora(weights, rng))
    windows = rng.integers(50, size=(2, 13))

    found = quick_jit(jax.value_and_grad(example.loss_fn.__wrapped__))(lora, weights, windows)
    assert_close(found, quick_jit(jax.value_and_grad(plain_loss))(lora, weights, windows))


def test_a_short_text_is_refused_before_the_weights_are_fetched(monkeypatch):
    monkeypatch.setattr(example, "tokens_of", lambda path: (np.arange(900), np.arange(100)))
    with pytest.raises(SystemExit, match="too short"):
        example.main("short.txt")
