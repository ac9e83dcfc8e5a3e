from pathlib import Path

import numpy as np
import pytest
import tomli_w

from nnjax import NnjaxError
from nnjax.config.load import read_config, resolved, run_config
from nnjax.config.saved_run import remembered_loss

BASE = """
data: {train: x.npy, label: y.npy, validation: 0.2}
model: {imports: [own.py], layers: [{type: fully_connected, units: 3}]}
optimizer: {type: sgd, momentum: 0.9, learning_rate: 0.5, schedule: cosine}
train: {loss: "own.py:loss", epochs: 7, patience: 2, keep_best: true, precision: float16}
quantize: {format: int8}
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in map(Path, ["base", "mine"]):
        folder.mkdir()
        np.save(folder / "x.npy", np.zeros(1))
    Path("base/b.yaml").write_text(BASE)

    def read(text, *overrides, extends='"../base/b.yaml"'):
        Path("mine/c.toml").write_text(f"extends = {extends}\n{text}")
        return read_config(Path("mine/c.toml"), overrides)

    return read


def test_each_path_starts_from_the_file_that_gives_it(read):
    base, mine = Path("base").resolve(), Path("mine").resolve()
    config = read('train.metrics = ["own.py:score"]\ndata.train.weights = "w.npy"')
    assert (config.data.train.path, config.data.label) == (f"{base}/x.npy", [f"{base}/y.npy"])
    assert (config.train.loss, config.model.imports) == (f"{base}/own.py:loss", [f"{base}/own.py"])
    assert config.train.metrics == [f"{mine}/own.py:score"]
    assert config.data.train.weights == f"{mine}/w.npy"
    for changed in (read('data.train = "x.npy"'), read("", "data.train=x.npy")):
        assert (changed.data.train.path, changed.data.label) == (f"{mine}/x.npy", [f"{base}/y.npy"])


def test_tables_merge_and_false_removes_a_key(read):
    config = read(
        "quantize = false\ntrain = {patience = false, keep_best = false}\n"
        "optimizer.schedule.warmup_steps = 5"
    )
    assert (config.quantize, config.train.patience, config.train.keep_best) == (None, None, False)
    assert (config.train.epochs, config.optimizer.momentum) == (7, 0.9)
    assert (config.optimizer.schedule.type, config.optimizer.schedule.warmup_steps) == ("cosine", 5)


def test_another_model_or_optimizer_drops_the_keys_of_the_first(read):
    config = read('model.load = "run"\noptimizer.type = "adam"')
    assert (config.model.layers, config.optimizer.momentum) == (None, None)
    assert config.model.imports and config.optimizer.learning_rate == 0.5


def test_of_several_files_the_later_wins_and_a_shared_base_counts_once(read):
    Path("long.toml").write_text('extends = "base/b.yaml"\nseed = 1\ntrain.epochs = 99')
    Path("seed.yml").write_text("extends: base/b.yaml\nseed: 2\nquantize: null")
    config = read("", extends='["../long.toml", "../seed.yml"]')
    assert (config.seed, config.train.epochs, config.quantize) == (2, 99, None)
    assert read("", "extends=../long.toml").train.epochs == 99


def test_a_stored_config_stands_alone(read):
    stored = resolved(read("seed = 4"))
    Path("base/b.yaml").unlink()
    Path("config.toml").write_text(tomli_w.dumps(stored))
    assert "extends" not in stored and resolved(run_config(Path())) == stored


@pytest.mark.parametrize(
    ("extends", "other", "message"),
    [
        ('"c.toml"', "", "cycle: mine/c.toml extends mine/c.toml. Remove"),
        ('"o.toml"', 'extends = "c.toml"', "c.toml extends mine/o.toml extends mine/c.toml. Rem"),
        ('"b.yaml"', "", "extends mine/b.yaml: no such file"),
        ('"../base"', "", "this is a folder"),
        ('"x.npy"', "", "only a .toml or .yaml"),
        ("true", "", "Give the path of a config"),
        ('"o.toml"', "seed = ", "extends mine/o.toml: not valid TOML"),
        ('"o.toml"', "sed = 1", r"\(which extends mine/o.toml\): .* Did you mean 'seed'"),
    ],
)
def test_bad_extends(read, extends, other, message):
    Path("mine/o.toml").write_text(other)
    with pytest.raises(NnjaxError, match=message):
        read("", extends=extends)


def test_an_empty_yaml_section_does_not_remove_the_inherited_one(read):
    Path("mine/o.yaml").write_text("optimizer:\n  # type: adam\nextends: ../base/b.yaml")
    with pytest.raises(NnjaxError, match="'optimizer' needs a value, or null"):
        read("", extends='"o.yaml"')


def test_a_long_chain_is_refused(read):
    for i in range(101):
        Path(f"mine/{i}.toml").write_text(f'extends = "{i + 1}.toml"')
    with pytest.raises(NnjaxError, match="limit of 100 files"):
        read("", extends='"0.toml"')


def test_a_run_does_not_replace_the_config_that_its_own_extends(read, cli):
    Path("base/config.toml").write_text('extends = "b.yaml"')
    read("", extends='"../base/config.toml"')
    failed = cli("train", "mine/c.toml", "--out", "base", "--overwrite", status=2)
    assert "would replace your own config.toml" in failed.err


def test_inherited_code_needs_trust_in_the_run_folder(read):
    Path("config.toml").write_text(tomli_w.dumps(resolved(read(""))))
    with pytest.raises(NnjaxError, match=r"base/own\.py:loss\. Pass --trust-code"):
        remembered_loss(Path(), None, trust_code=False)


def test_false_may_remove_what_the_base_lacks(read):
    config = read("prune = false\ntrain.ema = false\noptimizer.nesterov = false")
    assert (config.prune, config.train.ema, config.optimizer.nesterov) == (None, None, False)


def test_prodigy_shares_no_learning_rate_with_other_optimizers(read):
    assert read('optimizer.type = "prodigy"').optimizer.learning_rate == 1
    Path("p.yaml").write_text("extends: base/b.yaml\noptimizer: {type: prodigy, learning_rate: 2}")
    assert read('optimizer.type = "adam"', extends='"../p.yaml"').optimizer.learning_rate == 1e-3
