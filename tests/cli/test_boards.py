"""From a config to firmware: `inspect --board`, and `export` to plain C."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import nnjax
from tests.interop.c.toolchains import needs

pytestmark = pytest.mark.slow


@pytest.fixture
def run(project, cli):
    cli("train", project / "c.toml", "--out", project / "run")
    return project / "run"


def printed_by(folder):
    made = subprocess.run(["make", "-sC", folder, "run"], capture_output=True, check=True)
    return made.stdout.decode()


@needs("cortex-m4")
def test_a_config_foretells_the_firmware_of_its_run(project, run, cli):
    options = "--format", "int8", "--board", "cortex-m4", "--json"
    before = cli("inspect", project / "c.toml", *options).json
    after = cli("inspect", run, *options).json
    assert before["constants_bytes"] == after["constants_bytes"]
    assert before["flash_bytes"] == pytest.approx(after["flash_bytes"], rel=0.02)
    assert before["multiply_adds"] == 4 * 8 + 8 * 3

    out = project / "firm ware" / "2 $(modèle).c"
    result = cli("export", run, out, *options, "--firmware").json
    assert result["arena_bytes"] == before["arena_bytes"]
    assert (result["verified_in"], result["tolerance"], result["mismatches"]) == ("cortex-m4", 0, 0)
    assert result["instructions"] == pytest.approx(before["instructions"], rel=0.05)

    main = (out.parent / "main.c").read_text("utf-8")
    x = np.float32([re.findall(r"(-?[\d.e-]+)f[,}]", main)])
    model = nnjax.load(run)
    assert f"class: {model.task.classes[int(model(x).argmax())]}\n" in printed_by(out.parent)

    (out.parent / "main.c").write_text(main.replace("class: ", "mine: "), "utf-8")
    again = cli("export", run, out, "--board", "cortex-m0", "--firmware", "--overwrite")
    assert "kept your own main.c" in again.err
    assert "cortex-m0" in (out.parent / "Makefile").read_text("utf-8")
    assert "mine: " in printed_by(out.parent)


def test_limits_name_the_layer_even_without_tools(project, cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    wide = project / "c.toml", "--set", "model.layers.hidden.units=2048", "--board", "cortex-m0"
    result = cli("inspect", *wide, "--ram", "8KB", "--flash", "32 KiB", "--json", status=1)
    found = json.loads(result.out)
    assert (found["fits"], found["flash_is_estimated"], found["instructions"]) == (
        False,
        True,
        None,
    )
    assert re.search(r"RAM, and the limit is 8,192.*hidden \(8,2\d\d\)", result.err)
    assert re.search(r"flash, and the limit is 32,768. It runs out at head\.", result.err)
    fitting = cli("inspect", *wide, "--ram", found["ram_bytes"], "--flash", "1M").out
    assert "sudo apt install gcc-arm-none-eabi" in fitting
    assert fitting.endswith("It fits.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect m --ram 64KB", "need a board"),
        ("inspect m --board host", "no microcontroller"),
        ("inspect m --board cortex-m4 --ram 1,5MB", "--ram must be a size"),
        ("export m m.c --board m4", "unknown board 'm4'"),
        ("export m m.c --board riscv32", "install gcc-riscv64-unknown-elf .* qemu-system-misc"),
        ("export m m.c --verify", "needs cc.* apt install gcc"),
        ("export m m.c --firmware", "needs a board"),
        ("export m m.c --target litert", "numbers of the target tflm"),
        ("export m m.tflite --board cortex-m4", "for plain C"),
        ("export m mine.c", r"mine\.h exists"),
    ],
)
def test_mistakes_come_before_the_model_is_read(arguments, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    Path("mine.h").write_text("int mine;")
    assert re.search(message, cli(*arguments.split(), status=2).err)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.h"]
