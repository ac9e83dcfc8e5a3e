import random
import signal

import pytest

from tests.kills import MOMENTS, Project


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("kills"), "float16")


@pytest.mark.xdist_group("kills")
@pytest.mark.parametrize(
    ("moment", "number"),
    [*((moment, signal.SIGKILL) for moment in MOMENTS), ("among the steps", signal.SIGTERM)],
)
def test_a_killed_run_resumes_in_a_new_process_to_the_same_bytes(project, moment, number):
    assert project.history[0]["skipped_steps"] > 0
    left, different = project.kill_and_resume(moment, number, random.Random(0))
    assert different == []
    if number == signal.SIGTERM:
        assert left and all(map(str.isdigit, left))
