"""Changes to trees of plain values, to text and to bytes."""

import copy
import math
import re

import numpy as np

from tests.interop.damage import damaged

SIZES = [0, 1, 2, 3, 4, 7, 32, -1, -2, 255, 2**16, 2**24, 2**30, 2**31 - 1, 2**31, 2**32, 2**63]
NUMBERS = [*SIZES, -(2**31), 10**30, 10**400, 0.0, 0.5, 1.0, -0.5, 1e-50, 1e39, math.inf, math.nan]
TEXTS = ["", " ", "x", "none", "*", "[", "\0", "é𝔫", "a\nb", "1", "x" * 300]
ODD_VALUES = [*NUMBERS, *TEXTS, True, False, None, [], {}, [[]], [0], [1, 1], ["x"], {"x": 1}]

_FRAGMENTS = [
    *"[]{}=,:;#\"'\n\t\r\0-.|>&*!%@?()e9 ",
    *["\\\n", "\ufeff", "[" * 3000, "9" * 5000, ".a" * 3000, "2024-13-01", "2024-01-01", "1:2:3"],
    *["&a ", "*a", "<<: ", "!!set ", "!!binary ", "!!int ", "!!bool ", "!!timestamp ", "---\n"],
]


class Trees:
    """Changes a tree, mostly by what stands under the same key elsewhere in a corpus."""

    def __init__(self, corpus):
        self._by_key = {}
        for parent, key in _places(corpus):
            if isinstance(key, str):
                self._by_key.setdefault(key, []).append(parent[key])

    def changed(self, tree, rng):
        tree = copy.deepcopy(tree)
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            if places := list(_places(tree)):
                self._change(*rng.choice(places), rng)
        return tree

    def _change(self, parent, key, rng):
        old, other_key, draw = parent[key], rng.choice(list(self._by_key)), rng.random()
        if draw < 0.08:
            del parent[key]
        elif draw < 0.16 and isinstance(parent, list):
            parent.insert(key, copy.deepcopy(rng.choice(parent)))
        elif draw < 0.16:
            parent[other_key] = copy.deepcopy(rng.choice(self._by_key[other_key]))
        elif draw < 0.22:
            parent[key] = rng.choice([[old], [old] * 20, {other_key: old}, _nested(old, 120)])
        elif draw < 0.45:
            parent[key] = copy.deepcopy(rng.choice(self._by_key.get(key, [old])))
        elif draw < 0.8 and type(old) in (int, float):
            parent[key] = rng.choice([*SIZES, old + 1, old - 1] if type(old) is int else NUMBERS)
        else:
            parent[key] = copy.deepcopy(rng.choice(ODD_VALUES))


def _places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from _places(node[key])


def _nested(value, depth):
    return _nested([value], depth - 1) if depth else value


def changed_text(text, rng):
    for _ in range(rng.choice([1, 1, 2, 4])):
        starts = [0, *(found.end() for found in re.finditer(r"\W", text))]
        at = rng.choice(starts)
        end = rng.choice([at, at, at + 1, at + rng.randrange(30), len(text)])
        copied = text[(start := rng.choice(starts)) : start + rng.randrange(40)]
        text = text[:at] + rng.choice([rng.choice(_FRAGMENTS), copied, ""]) + text[end:]
    return text


def changed_bytes(content, rng, head=None):
    """`head` is how many bytes at the start say how to read the others."""
    draw, at = rng.random(), rng.randrange(len(content) + 1)
    if draw < 0.1 or len(content) < 8:
        return content[:at]
    if draw < 0.2:
        return content[:at] + rng.randbytes(rng.randrange(1, 9)) + content[rng.choice([at, -4]) :]
    head = head if head and draw < 0.8 else len(content)
    return (
        bytes(damaged(content[:head], np.random.default_rng(rng.getrandbits(32)))) + content[head:]
    )


def stays_inside(text):
    """Whether no path in a config or .ini can lead out of its folder, even through an escape."""
    return not re.search(r"/|~|\.\.|\\[^\n0n\"]", text.replace("\\u0000", ""))
