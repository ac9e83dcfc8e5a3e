"""The all-MiniLM-L6-v2 example, against BERT in NumPy on the published weights."""

import math

import numpy as np
import pytest

from tests.targets.runners import require_runtime


def bert(weights, tokens):
    """The embedding of one sentence without padding, in float64."""

    def dense(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    x = np.float64(weights["embeddings.word_embeddings.weight"][tokens])
    x += weights["embeddings.position_embeddings.weight"][: len(tokens)]
    x = norm("embeddings", x + weights["embeddings.token_type_embeddings.weight"][0])
    for layer in (f"encoder.layer.{i}" for i in range(6)):
        q, k, v = (
            dense(f"{layer}.attention.self.{name}", x).reshape(-1, 12, 32)
            for name in ("query", "key", "value")
        )
        powers = np.exp(np.einsum("qhd,khd->hqk", q, k) / math.sqrt(32))
        mixed = np.einsum("hqk,khd->qhd", powers / powers.sum(-1, keepdims=True), v)
        mixed = dense(f"{layer}.attention.output.dense", mixed.reshape(x.shape))
        x = norm(f"{layer}.attention.output", x + mixed)
        wide = dense(f"{layer}.intermediate.dense", x)
        wide *= (1 + np.vectorize(math.erf)(wide / math.sqrt(2))) / 2
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", wide))
    return x.mean(0) / np.linalg.norm(x.mean(0))


@pytest.mark.accuracy
def test_its_int8_file_gives_the_published_models_embeddings(tmp_path):
    require_runtime("litert")
    from examples import minilm  # it imports LiteRT

    exact, found = minilm.main(tmp_path / "minilm.tflite")
    weights, sentences = (
        minilm.published_weights(),
        zip(*minilm.tokenized(minilm.SENTENCES), strict=True),
    )
    expected = np.array([bert(weights, tokens[:length]) for tokens, length in sentences])
    np.testing.assert_allclose(exact, expected, atol=1e-5)
    assert (found * expected).sum(1).min() >= 0.99
    assert found[0] @ found[1] > found[0] @ found[2] + 0.2
    assert (tmp_path / "minilm.tflite").stat().st_size < 24e6  # float32 takes 90 MB
