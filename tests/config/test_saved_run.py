import numpy as np
import pytest

import nnjax
from nnjax import nn
from nnjax.config.saved_run import training_samples
from tests.support import normal

WEIGHTS = np.array([1, 0, 2, 0, 0.5, 1], np.float32)


@pytest.mark.parametrize("file", ["d.csv", "d.npz", "steps.npz"])
def test_default_calibration_leaves_out_examples_of_no_weight(tmp_path, file):
    x, weights = normal(6, 2), WEIGHTS
    if file == "steps.npz":
        x, weights = normal(6, 3, 2), np.outer(WEIGHTS, [1, 0, 1])
    if file == "d.csv":
        table = np.column_stack([x, np.zeros(6), weights])
        np.savetxt(tmp_path / file, table, delimiter=",", header="a,b,y,w", comments="")
    else:
        np.savez(tmp_path / file, x=x, y=np.zeros(weights.shape), w=weights)
    config = f'data = {{train = "{file}", label = "y", weights = "w"}}\nmodel.layers = []'
    (tmp_path / "config.toml").write_text(config)
    model = nnjax.Model.create(nn.FullyConnected(1), x)
    np.testing.assert_array_equal(training_samples(model, tmp_path).inputs[0], x[WEIGHTS > 0])
