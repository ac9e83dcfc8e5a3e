"""Seeded damage to a model file."""

import time

import numpy as np

import nnjax

WORDS = [0, 1, 2, 3, 5, 255, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 0x7FC00000, 0x7F800000]


def damaged(content, rng):
    """A bit, a byte or a telling word changed, in up to three places."""
    data = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        at, kind = int(rng.integers(len(data) - 4)), rng.integers(3)
        if kind == 0:
            data[at] ^= 1 << int(rng.integers(8))
        elif kind == 1:
            data[at] = int(rng.integers(256))
        else:
            data[at - at % 4 : at - at % 4 + 4] = int(rng.choice(WORDS)).to_bytes(4, "little")
    return data


def survey_damage(path, rounds, seed=0):
    """How often loading was refused. Any other error passes through."""
    content, refusals = path.read_bytes(), 0
    for number in range(rounds):
        path.write_bytes(damaged(content, np.random.default_rng([seed, number])))
        start = time.process_time()
        try:
            nnjax.load(path)
        except nnjax.NnjaxError:
            refusals += 1
        assert time.process_time() - start < 20, number
    return refusals
