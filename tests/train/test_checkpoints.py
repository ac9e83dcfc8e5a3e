import optax
import pytest

import nnjax
from nnjax import nn
from tests.support import assert_identical, batches, blobs, fit, two_layers


def run(folder, data=None, **options):
    settings = {
        "optimizer": optax.adam(optax.cosine_decay_schedule(0.05, 20)),
        "precision": {"compute": "float16", "weights": {"hidden": "int4"}},
        "loss": "mse",
        "epochs": 4,
        "validation": (blobs(9)[0], 9 * blobs(9)[0][:, :3]),
        "checkpoint_every": 4 if folder else None,
    }
    data = (blobs(35)[0], 9 * blobs(35)[0][:, :3]) if data is None else data
    return fit(two_layers(nn.Dropout(0.2)), data, checkpoints=folder, **settings | options)


def stop_after(step):
    def stop(progress):
        if progress.step > step:
            raise KeyboardInterrupt

    return stop


@pytest.mark.parametrize(
    "data", [None, batches((blobs(35)[0], 9 * blobs(35)[0][:, :3]))], ids=["arrays", "batches"]
)
def test_a_run_stopped_in_mid_epoch_resumes_to_the_same_bits(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unbroken = run(None, data)
    assert 0 < unbroken.history[0]["skipped_steps"] <= unbroken.history[-1]["skipped_steps"] < 12
    with pytest.raises(KeyboardInterrupt):
        run("points de contrôle", data, on_progress=stop_after(12))
    assert sorted(path.name for path in (tmp_path / "points de contrôle").iterdir()) == ["12", "8"]
    seen = []
    resumed = run("points de contrôle", data, resume=True, on_progress=seen.append)
    assert seen[0].step == 12
    assert_identical(resumed.model, unbroken.model)
    assert resumed.history == unbroken.history


@pytest.mark.parametrize("every", [5, None])
def test_a_finished_run_takes_more_epochs(every, tmp_path):
    first = run(tmp_path, epochs=2, checkpoint_every=every, resume=True)
    assert run(tmp_path, epochs=2, checkpoint_every=every, resume=True).history == first.history
    assert_identical(run(tmp_path, checkpoint_every=every, resume=True).model, run(None).model)


def test_another_runs_checkpoints_are_not_used_or_lost(tmp_path):
    run(tmp_path, epochs=2)
    for options, message in [
        ({"resume": False}, "another run's checkpoints"),
        ({"seed": 1}, "differs in: seed"),
        ({"data": (blobs(35)[0], blobs(35)[0][:, :3])}, "differs in: data"),
        ({"precision": "float16"}, "hidden/weight"),
        ({"optimizer": optax.sgd(0.1)}, "opt_state"),
        ({"epochs": 1}, "reached epoch 2"),
    ]:
        with pytest.raises(nnjax.NnjaxError, match=message):
            run(tmp_path, **{"resume": True} | options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["10", "8"]


def test_one_half_does_not_resume_from_the_masters_of_the_other(tmp_path):
    fit(checkpoints=tmp_path, trainable={"head": "first half"})
    with pytest.raises(nnjax.NnjaxError, match="differs in: the units of head/weight"):
        fit(checkpoints=tmp_path, trainable={"head": "second half"}, resume=True, epochs=2)


def test_a_damaged_checkpoint_is_named(tmp_path):
    run(tmp_path, epochs=2)
    for path in (tmp_path / "10" / "arrays").rglob("*"):
        if path.is_file():
            path.write_bytes(b"x")
    with pytest.raises(nnjax.NnjaxError, match="10: damaged"):
        run(tmp_path, resume=True)
