import pytest


@pytest.fixture
def own_folder_and_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NNJAX_CACHE", str(tmp_path / "cache"))
