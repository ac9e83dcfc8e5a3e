"""Turning the values of `--sweep` into a grid of named configs that share one validation split."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnjax.config.ini import SAVE_KEYS
from nnjax.config.load import read_config, resolved
from nnjax.config.parse import key_of, parse_value
from nnjax.config.schema import Config
from nnjax.errors import NnjaxError, located
from nnjax.limits import MAX_SWEEP_RUNS

# Lower case only, since some file systems would take two names that differ in case for one.
_PORTABLE_NAME = re.compile(r"[a-z0-9_.,=+-]{1,120}(?<!\.)")


def read_grid(
    path: Path, sweeps: Sequence[str], overrides: Sequence[str] = (), weights: Path | None = None
) -> dict[str, Config]:
    """Read the config of each combination of values, by the name of its run folder.

    Args:
        sweeps: The values of `--sweep`, each as `section.key=[value, ...]`.
        overrides: The values of `--set`, which all runs share.
    """
    taken = [*map(key_of, overrides), *["model.weights"] * bool(weights)]
    axes: dict[str, list[str]] = {}
    for sweep in sweeps:
        with located(f"--sweep {sweep}"):
            if (key := key_of(sweep)) in (*taken, *axes):
                raise NnjaxError(f"another flag sets {key} too. Give it once.")
            axes[key] = [f"{key}={value}" for value in _values(sweep)]
    if (size := math.prod(map(len, axes.values()))) > MAX_SWEEP_RUNS:
        raise NnjaxError(
            f"--sweep makes {size:,} runs, and the limit is {MAX_SWEEP_RUNS:,}. Give fewer values."
        )

    def read(point: Sequence[str]) -> Config:
        # A table is set before the keys inside it, which it would otherwise replace.
        ordered = sorted([*overrides, *point], key=lambda one: key_of(one).count("."))
        return read_config(path, ordered, weights)

    configs, names = {}, dict[str, str]()
    for point in itertools.product(*axes.values()):
        name = _folder_name(point)
        with located(f"--sweep {' '.join(point)}"):
            config = _without_save_paths(read(point))
            if same := names.get(settings := json.dumps(resolved(config))):
                raise NnjaxError(f"this is the same run as {same}. Give each value once.")
        configs[name], names[settings] = config, " ".join(point)
    if "data.weights" in axes:
        configs = _without_weights_as_inputs(configs)
    splits = {(config.seed, config.data.shuffle) for config in configs.values()}
    if {"seed", "data.shuffle"} & axes.keys() or len(splits) > 1:
        seed = read([values[0] for key, values in axes.items() if key != "seed"]).seed
        return _with_one_split(configs, seed)
    return configs


def _values(sweep: str) -> list[str]:
    """The values in `key=[...]`, each written as `--set` takes it."""
    text = sweep.partition("=")[2].strip()
    if not (key_of(sweep) and text.startswith("[") and text.endswith("]")):
        raise NnjaxError("write it as section.key=[a, b], such as 'train.batch_size=[16, 64]'.")
    if re.search(r"""["'\[{]""", text[1:]):
        values = parse_value(text)
    else:  # a shell takes the quotes off ["adam","sgd"]
        items = [item.strip() for item in text[1:-1].rstrip().removesuffix(",").split(",")]
        values = list(map(parse_value, items)) if all(items) else []
    if not values:
        raise NnjaxError("a value is missing. List one or more, with commas between them.")
    return [value if _needs_no_quotes(value) else _as_toml(value) for value in values]


def _needs_no_quotes(value: Any) -> bool:
    is_plain = isinstance(value, str) and re.fullmatch(r"[^\s\[{]\S*( \S+)*", value)
    return bool(is_plain) and parse_value(value) == value


def _as_toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{','.join(f'{_as_toml(key)}={_as_toml(own)}' for key, own in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_as_toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def _folder_name(point: Sequence[str]) -> str:
    """A name that depends only on a run's own values, so that a resumed sweep may add others."""
    name = ",".join(sorted(point))
    if _PORTABLE_NAME.fullmatch(name):
        return name
    readable = re.sub(r"[^a-zA-Z0-9_.,=+-]+", "_", name.replace('"', ""))[:100]
    return f"{readable}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def _with_one_split(configs: Mapping[str, Config], seed: int) -> dict[str, Config]:
    """Give the runs that hold out a fraction the random split that `seed` picks."""
    if not any(config.data.shuffle for config in configs.values()):
        return dict(configs)  # all hold out the last rows

    def pinned(config: Config) -> Config:
        if config.data.split_seed is not None or not isinstance(config.data.validation, float):
            return config
        data = config.data.model_copy(update={"split_seed": seed})
        return config.model_copy(update={"data": data})

    return {name: pinned(config) for name, config in configs.items()}


def _without_weights_as_inputs(configs: Mapping[str, Config]) -> dict[str, Config]:
    """Drop the columns that other runs take as weights, which often give the label away."""
    from nnjax.data.sources.registry import source_class  # which imports JAX

    swept = {config.data.weights for config in configs.values()}

    def dropping(config: Config) -> Config:
        data = config.data
        others = sorted(filter(None, swept - {data.weights, *(data.drop or ())}))
        if not others or data.columns or not source_class(data.train.path).has_columns:
            return config
        data = data.model_copy(update={"drop": [*(data.drop or ()), *others]})
        return config.model_copy(update={"data": data})

    return {name: dropping(config) for name, config in configs.items()}


def _without_save_paths(config: Config) -> Config:
    """Drop an .ini's save_path and save_best_path, at which each run would replace the last."""
    if (ini := config.model.ini) is None:
        return config
    own = {key: value for key, value in ini.get("model", {}).items() if key not in SAVE_KEYS}
    model = config.model.model_copy(update={"ini": {**ini, "model": own}})
    return config.model_copy(update={"model": model})
