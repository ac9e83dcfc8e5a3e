import gc
import itertools
import json
import os
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from hypothesis import settings

from nnjax.cli import main
from nnjax.kernels.cpu import library
from tests.support import ROOT, unavailable

jax.config.update("jax_num_cpu_devices", 8)
# Training stays on this one, and so keeps the native kernels, unless a test asks for `devices`.
jax.config.update("jax_default_device", jax.devices()[0])
# Compiling is most of the suite's time. Workers, commands in subprocesses and later runs share it.
for option, value in {
    "jax_compilation_cache_dir": os.environ.get("JAX_COMPILATION_CACHE_DIR", f"{ROOT}/.jax_cache"),
    "jax_persistent_cache_min_compile_time_secs": 0,
}.items():
    jax.config.update(option, value)
    os.environ[option.upper()] = str(value)
os.environ.setdefault("NNJAX_CACHE", "off")  # keeps decoded files out of the home folder
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A sweep's first case is quick, and its others are slow."""
    begun = set()
    for item in items:
        if item.get_closest_marker("sweep"):
            if item.function in begun:
                item.add_marker(pytest.mark.slow)
            begun.add(item.function)


def pytest_collection_finish():
    """Tracing makes many short-lived objects, and each collection would scan all the modules."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)


_tests_begun = itertools.count(1)


def pytest_runtest_setup():
    """Each program that JAX keeps takes memory, and slows the lowering of all later ones."""
    if next(_tests_begun) % 80 == 0:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def reference():
    folder = Path(os.environ.get("NNJAX_REFERENCE", ROOT.parent / "shared"))
    if not (folder / "reference").is_dir():
        unavailable(f"no reference data in {folder}; set NNJAX_REFERENCE")
    return folder.resolve()


@pytest.fixture
def native(monkeypatch):
    monkeypatch.delenv("NNJAX_KERNELS", raising=False)
    if not library.instruction_sets():
        unavailable(f"no native kernels: {library.load()}")


@pytest.fixture(params=["native", "xla"])
def kernels(request, monkeypatch):
    """Each path in turn. It holds for functions that are compiled from now on."""
    if request.param == "native":
        request.getfixturevalue("native")
    else:
        monkeypatch.setenv("NNJAX_KERNELS", "xla")
    return request.param


@pytest.fixture
def compiles():
    """The seconds of each compilation by XLA since the test began."""
    events = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            events.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def cli(capsys):
    """Run the command in this process, and require its exit status."""

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert (stopped.value.code or 0) == status, err
        as_json = json.loads(out) if "--json" in arguments and status == 0 else None
        return SimpleNamespace(out=out, err=err, json=as_json)

    return run
