import jax.numpy as jnp
import numpy as np

from nnjax import optim
from nnjax.train import moment_migrations
from tests.support import quick_jit


def test_the_moments_of_the_first_release_keep_their_values():
    rng, state = np.random.default_rng(0), optim.adam_8bit(0.1).init(jnp.zeros(300))
    first, second = rng.integers(-127, 128, 300), rng.integers(128, 256, 300)
    stored, *rest = moment_migrations.as_stored(state)
    stored = stored._replace(
        step=jnp.int32(7),
        mu=stored.mu._replace(codes=jnp.int8(first), largest=jnp.float32([1, 1e-3])),
        nu=stored.nu._replace(codes=jnp.uint8(second), largest=jnp.float32([8, 8e-3])),
    )
    (step, ratios, logarithms), *_ = quick_jit(moment_migrations.upgraded)((stored, *rest))
    largest = np.where(np.arange(300) < 256, 1, 1e-3)
    mu, roots = (first / 127) ** 3 * largest, (second / 255) ** 4 * 8 * largest
    assert step == 7
    np.testing.assert_allclose(logarithms.roots(), roots, rtol=0.02)
    np.testing.assert_allclose(ratios.decode(), mu / roots, atol=0.03)
