import dataclasses

import jax
import numpy as np
import pytest

from nnjax.config.job import build_training_job
from nnjax.config.load import read_config

CONFIG = """
[data]
train = "t.csv"
label = ["b", "a"]
window = 4
horizon = 2
standardize = true
[model]
layers = [{ type = "flatten" }, { type = "fully_connected", units = 4 }]
[train]
loss = "mse"
"""


@pytest.mark.slow
def test_layers_that_predict_no_change_repeat_the_last_value(tmp_path):
    rows = np.random.default_rng(0).normal(1, 1, (30, 3)).cumsum(0) * [1, 5, 100]
    np.savetxt(tmp_path / "t.csv", rows, delimiter=",", header="a,other,b", comments="")
    (tmp_path / "c.toml").write_text(CONFIG)
    job = build_training_job(read_config(tmp_path / "c.toml"))
    model = job.stored_model()
    still = dataclasses.replace(model, params=jax.tree.map(np.zeros_like, model.params))
    forecasts = still(job.data.examples.inputs[0])
    np.testing.assert_allclose(forecasts, rows[3:-2, [2, 0, 2, 0]], 1e-4)
