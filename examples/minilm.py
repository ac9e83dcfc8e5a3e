"""Build the sentence encoder all-MiniLM-L6-v2 from nnjax's layers, and export it with int8 weights.

    pip install -e ".[examples,litert]"
    python examples/minilm.py minilm.tflite

The weights come from the Hugging Face hub. The file takes int32 tokens, padded to STEPS, and their
number. It gives a unit vector, so the dot product of two is the sentences' cosine similarity.
"""

import dataclasses
import sys

import jax
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import nnjax
from nnjax import nn

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
VOCABULARY, WIDTH, LAYERS, HEADS, STEPS = 30522, 384, 6, 12, 64
SENTENCES = [
    "A man is playing the guitar on stage.",
    "Someone performs a song with an instrument.",
    "The stock market fell sharply on Monday after the central bank raised its interest rates.",
    "Hello!",
]


def block(name):
    """One of BERT's encoder layers."""
    return nn.Graph(
        nn.MultiHeadAttention(HEADS, name="attention"),
        nn.Node(nn.Add(), ["input", "attention"]),
        nn.LayerNorm(epsilon=1e-12, name="attention_norm"),
        nn.FullyConnected(4 * WIDTH, activation="gelu", name="up"),
        nn.FullyConnected(WIDTH, name="down"),
        nn.Node(nn.Add(), ["attention_norm", "down"]),
        nn.LayerNorm(epsilon=1e-12, name="output_norm"),
        name=name,
    )


def network():
    embeddings = nn.Graph(
        nn.Embedding(VOCABULARY, WIDTH, name="words"),
        nn.Constant(shape=(STEPS, WIDTH), trainable=True, name="positions"),
        nn.Node(nn.Add(), ["words", "positions"]),
        nn.LayerNorm(epsilon=1e-12, name="norm"),
        name="embeddings",
    )
    blocks = [block(f"block_{i}") for i in range(LAYERS)]
    return nn.Sequential(embeddings, *blocks, nn.MeanOverTime(), nn.Activation("l2_normalize"))


def published_weights():
    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def params_from(weights):
    """The published weights under nnjax's names. PyTorch stores a matrix transposed."""

    def dense(name):
        return {"weight": weights[f"{name}.weight"].T, "bias": weights[f"{name}.bias"]}

    def norm(name):
        return {"scale": weights[f"{name}.weight"], "bias": weights[f"{name}.bias"]}

    def encoder_layer(name):
        inputs = {own: dense(f"{name}.attention.self.{own}") for own in ("query", "key", "value")}
        return {
            "attention": inputs | {"output": dense(f"{name}.attention.output.dense")},
            "attention_norm": norm(f"{name}.attention.output.LayerNorm"),
            "up": dense(f"{name}.intermediate.dense"),
            "down": dense(f"{name}.output.dense"),
            "output_norm": norm(f"{name}.output.LayerNorm"),
        }

    words, positions, types = (
        weights[f"embeddings.{name}_embeddings.weight"]
        for name in ("word", "position", "token_type")
    )
    embeddings = {
        "words": {"weight": words},
        "positions": {"value": positions[:STEPS] + types[0]},  # every token is of the first type
        "norm": norm("embeddings.LayerNorm"),
    }
    blocks = {f"block_{i}": encoder_layer(f"encoder.layer.{i}") for i in range(LAYERS)}
    return jax.device_put({"embeddings": embeddings, **blocks})


def pretrained():
    model = nnjax.Model.create(network(), np.zeros((1, STEPS), np.int32))
    task = dataclasses.replace(model.task, lengths="lengths")  # so that its file takes them
    return dataclasses.replace(model, params=params_from(published_weights()), task=task)


def tokenized(sentences):
    """The sentences' tokens, padded to STEPS, and how many each has."""
    tokenizer = Tokenizer.from_pretrained(MODEL).compile()
    tokens, lengths = np.zeros((len(sentences), STEPS), np.int32), []
    for row, sentence in zip(tokens, sentences, strict=True):
        *ids, end = np.trim_zeros(np.int32(tokenizer.encode(sentence).ids), "b")
        ids = [*ids[: STEPS - 1], end]
        row[: len(ids)] = ids
        lengths.append(len(ids))
    return tokens, np.int32(lengths)


def in_litert(path, tokens, lengths):
    interpreter, vectors = Interpreter(str(path)), []
    interpreter.allocate_tensors()
    for example in zip(tokens, lengths, strict=True):
        for detail, values in zip(interpreter.get_input_details(), example, strict=True):
            interpreter.set_tensor(detail["index"], values[None])
        interpreter.invoke()
        vectors.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"])[0])
    return np.array(vectors)


def main(path):
    model, (tokens, lengths) = pretrained(), tokenized(SENTENCES)
    nnjax.export(nnjax.quantize(model, "int8"), path, target="litert")
    exact, found = np.asarray(model(tokens, mask=lengths)), in_litert(path, tokens, lengths)
    print(f"least cosine with the float model: {(exact * found).sum(1).min():.4f}")
    for sentence, similarity in zip(SENTENCES, found @ found[0], strict=True):
        print(f"{similarity:5.2f}  {sentence}")
    return exact, found


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
