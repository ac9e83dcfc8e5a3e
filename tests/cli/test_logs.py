import json
from pathlib import Path

import pytest

from tests.train.test_tensorboard import scalars


@pytest.mark.slow
def test_a_run_folders_log_follows_its_metrics(cli, project):
    def train(*flags):
        cli("train", project / "c.toml", "--out", "run", *flags)
        rows = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
        return [(row["step"], pytest.approx(row["val_loss"])) for row in rows]

    logs, asked = Path("run/tensorboard"), "--set=train.tensorboard=true"
    train("--set=train.epochs=2")
    assert not logs.exists()
    assert train("--resume", asked) == scalars(logs)["val_loss"]
    assert train("--overwrite", "--set=train.epochs=1", asked) == scalars(logs)["val_loss"]
    assert len(list(logs.iterdir())) == 1
