"""Running many generated models in one firmware, and comparing each with its model."""

import numpy as np

from nnjax import NnjaxError
from nnjax.interop.c import boards
from nnjax.interop.c.export import to_c
from nnjax.interop.c.harness import call_models, harness_files
from nnjax.interop.c.verification import calls_for, expected_for, require_correct


def cases_of(models, calls=16):
    """Each model's calls and expected outputs. `models` is a dict, whose keys name the files."""
    jobs = [calls_for(to_c(model, name)) for name, model in models.items()]
    jobs = [job.first(max(calls, 2 * job.stream)) for job in jobs]
    cases = [(job, expected_for(job)) for job in jobs]
    for job, expected in cases:
        is_varied = any(len(np.unique(y)) > 2 for y in expected)
        assert is_varied, f"{job.model.name}: a constant output shows nothing"
    return cases


def mismatches(cases, board, flags=(), cpp=False):
    """What is wrong with each model's outputs, stack or arena on a board, by its name."""
    jobs, found = [job for job, _ in cases], {}
    files = harness_files([job.model for job in jobs])
    with boards.built(files, board, [*boards.WARNINGS, *flags], cpp=cpp) as firmware:
        results = call_models(firmware, jobs)
    for (job, expected), own in zip(cases, results, strict=True):
        assert own.arena_bytes == job.model.arena_bytes
        try:
            require_correct(job, own, expected, board)
        except NnjaxError as error:
            found[job.model.name] = str(error)
    return found
