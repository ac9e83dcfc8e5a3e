"""Encoded weights in ordinary JAX: operators, `scan` and `jax.export`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnjax
from nnjax import optim
from nnjax.formats.registry import FORMATS
from tests.support import assert_close, assert_identical, normal, primitives, quick_jit, weight_for


def test_operators_give_what_they_give_on_the_decoded_values():
    weight, x, v = nnjax.encode(normal(6, 5), "int4"), normal(2, 3, 6), normal(5)
    values = np.asarray(weight.decode())

    def uses(w):
        matmuls = x @ w, w @ v, w @ normal(2, 5, 4), w.T @ x[0, 0]
        return *matmuls, w[1], w[:, 2:], w[np.array([3, 0])], jnp.stack(list(w))

    assert_close(quick_jit(uses)(weight), uses(values))
    assert_close(x @ weight, x @ values)
    assert "fully_connected" in primitives(lambda w: w.T @ x[0, 0], weight)


def test_a_stack_scans_and_its_layers_stay_encoded():
    stack, x = optim.store(normal(3, 4, 4), "int8"), normal(2, 4)
    assert (stack[-1].format, stack[-1].shape) == ("int8", (4, 4))

    def scanned(weights):
        return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, weights)[0].sum()

    def unrolled(weights):
        return jnp.tanh(jnp.tanh(jnp.tanh(x @ weights[0]) @ weights[1]) @ weights[2]).sum()

    found = quick_jit(
        lambda w: [optim.scaled_value_and_grad(f, ())(w) for f in (scanned, unrolled)]
    )
    assert_close(found(stack), [quick_jit(jax.value_and_grad(scanned))(stack.decode())] * 2)


@pytest.mark.slow
def test_every_kind_of_format_survives_jax_export():
    kinds = {kind: name for name, kind in FORMATS.items()}
    weights = [nnjax.encode(weight_for(name, 64, 16), name) for name in kinds.values()]
    function = jax.jit(lambda ws: (ws, normal(2, 64) @ ws[1]))
    restored = jax.export.deserialize(jax.export.export(function)(weights).serialize())
    same, y = restored.call(weights)
    assert_identical(same, weights)
    assert_close(y, normal(2, 64) @ np.asarray(weights[1].decode()))
