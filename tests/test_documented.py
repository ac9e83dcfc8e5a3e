"""The examples and the manual run as written."""

import importlib.util
import itertools
import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest

from nnjax.interop.c.boards import BOARDS
from tests.support import ROOT, unavailable

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"][
    "optional-dependencies"
]
FENCE = re.compile(r'(?ms)^```(\w*)(?: title="(.+?)")?\n(.*?)^```$')
ONLY_SHOWN = ("cpp", "text")  # tflite-micro's C++ headers are in no package
NEEDS = {"cc": shutil.which("cc"), "--verify": importlib.util.find_spec("tflite_micro")}
NEEDS |= {name: not board.missing for name, board in BOARDS.items() if board.emulator}

# The lines that a page cannot run by itself.
LEFT_OUT = {
    "python3 -m venv .venv && source .venv/bin/activate": "the Makefile does this",
    "pip install -e .": "the Makefile does this",
    "python examples/distilgpt2.py input.txt": "tests/test_pretrained.py does this",
    "sudo apt install make gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm": "CI does",
    "make demo": "CI runs it",
    "make test": "it is the rest of this suite",
    "python -m benchmarks.gpu | tee report.md": "it needs a card",
}


class Block(NamedTuple):
    language: str
    file: str
    text: str


def blocks(page):
    return [Block(*found) for found in FENCE.findall(page.read_text("utf-8"))]


def commands(script):
    lines = (re.sub(r"(^|\s+)#.*", "", line) for line in script.replace("\\\n", "").splitlines())
    for line in filter(None, lines):
        if install := re.fullmatch(r'pip install -e "\.\[(.+)\]"', line):
            assert set(install[1].split(",")) <= EXTRAS.keys()
        elif line not in LEFT_OUT:
            yield line


def run_in_shell(lines):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = "{}:{}".format(*server.getsockname())
    script = "\n".join(lines).replace("127.0.0.1:7000", address)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(
        ["bash", "-ec", script], env=os.environ | {"PATH": path}, check=True, timeout=600
    )


def run_commands(script, cli):
    """The plain calls of nnjax at the start stay in this process, which has JAX imported."""
    lines = list(commands(script))
    for word, is_here in NEEDS.items():
        if not is_here and any(word in line.split() for line in lines):
            unavailable(f"what `{word}` needs is not installed")
    while lines and re.fullmatch(r"nnjax [^&|<>;$]*", lines[0]):
        cli(*shlex.split(lines.pop(0))[1:])
    if lines:
        run_in_shell(lines)


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name_of)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    for folder in ("configs", "examples"):
        Path(folder).symlink_to(ROOT / folder)
    names = {"__name__": "__main__"}
    for block in blocks(page):
        if block.file:
            Path(block.file).write_text(block.text, "utf-8")
        elif "jax.config.update" in block.text:  # which must not outlast this test
            subprocess.run([sys.executable, "-c", block.text], check=True)
        elif block.language == "python":
            exec(compile(block.text, page.name, "exec"), names)
        elif block.language == "sh":
            run_commands(block.text, cli)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_block_escapes_being_run(page):
    found = blocks(page)
    assert page.read_text("utf-8").count("```") == 2 * len(found)
    for i, block in enumerate(found, 1):
        if block.file:
            assert any(block.file in later.text for later in found[i:]), "nothing uses it"
        else:
            assert block.language in ("python", "sh", *ONLY_SHOWN), "give it a title, and use it"


def test_what_is_left_out_is_still_in_the_manual():
    texts = [block.text for block in itertools.chain(*map(blocks, PAGES))]
    assert [line for line in LEFT_OUT if not any(line in text for text in texts)] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_nothing_installs_nnjax_by_name():
    """It is in no package index, where that name could be a stranger's."""
    files = [*PAGES, *ROOT.glob("nnjax/**/*.py"), *ROOT.glob("examples/*.*py*")]
    by_name = re.compile(r"nnjax\[|pip install\W+nnjax")
    texts = {name_of(file): file.read_text("utf-8") for file in files if file.is_file()}
    assert [name for name, text in texts.items() if by_name.search(text)] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [name_of(page) for page in PAGES[1:] if f"]({name_of(page)})" not in readme] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["functions.py", "sequences.py"])
def test_examples_learn(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name))
    assert float(capsys.readouterr().out.split("accuracy")[-1]) > 0.88
