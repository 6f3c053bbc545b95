"""Typed access to a file's settings, and the checks that every container's config must pass."""

import json
from collections.abc import Mapping
from math import log
from pathlib import Path
from typing import Any

import numpy as np

from tritwise.checkpoints.checkpoint import Config
from tritwise.checkpoints.problems import Problem, blaming, brief, first_bytes
from tritwise.plan import DELTA_HEAD_DIMS, Gate

MAX_SIZE = 2**31 - 1
MAX_NUMBER = 1e30
MAX_JSON_BYTES = 16 << 20
GATES: dict[str, Gate] = {"silu": "silu", "swish": "silu", "relu2": "relu2"}


class Settings:
    """Remembers which keys were asked for, so that the others can be refused. Null counts as absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.prefix = prefix  # of the keys, as the user sees them
        self.asked: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str, default: Any = None) -> Any:
        """A key without a default is required."""
        self.asked.add(key)
        if key not in self.values and default is None:
            raise Problem(f"it lacks the setting {self.prefix}{key}")
        return self.values.get(key, default)

    def wrong(self, key: str, rule: str) -> Problem:
        return Problem(f"{self.prefix}{key} is {brief(self.values.get(key))}, but {rule}")

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= MAX_SIZE:
            raise self.wrong(key, f"must be a whole number from 1 to {MAX_SIZE}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 1 / MAX_NUMBER < value < MAX_NUMBER:
            raise self.wrong(key, f"must be a number between {1 / MAX_NUMBER:g} and {MAX_NUMBER:g}")
        return float(value)

    def one_of(self, key: str, *allowed: Any) -> Any:
        """The first of `allowed` is the default."""
        value = self.get(key, allowed[0])
        if not isinstance(value, str | int | float) or value not in allowed:
            raise self.wrong(key, f"tritwise supports only {', '.join(map(repr, allowed))}")
        return value

    def required(self, key: str, *allowed: Any) -> Any:
        """`one_of`, without a default."""
        self.get(key)
        return self.one_of(key, *allowed)

    def integers(self, key: str) -> np.ndarray:
        value = self.get(key)
        if not isinstance(value, np.ndarray) or value.ndim != 1 or value.dtype.kind not in "biu":
            raise self.wrong(key, "must be an array of whole numbers")
        return value

    def names(self, key: str) -> list[str]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self.wrong(key, "must be a list of names")
        return value

    def section(self, key: str) -> "Settings":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.wrong(key, "must be an object")
        return Settings(value, f"{self.prefix}{key}.")

    def gate(self, key: str, default: Gate) -> Gate:
        return GATES[self.one_of(key, *dict.fromkeys([default, *GATES]))]

    def refuse_others(self, *ignored: str) -> None:
        for key in sorted(self.values.keys() - self.asked - set(ignored)):
            raise unknown_setting(self.prefix + key)


def unknown_setting(key: str) -> Problem:
    return Problem(
        f"tritwise does not know the setting {brief(key)}, and ignoring it could give wrong output"
    )


def read_settings(path: Path) -> Settings:
    return Settings(_read_object(path))


def read_json(path: Path) -> dict[str, Any]:
    """The object in an optional file."""
    return _read_object(path) if path.is_file() else {}


def _read_object(path: Path) -> dict[str, Any]:
    with blaming(path):
        first_bytes(path)
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise Problem(f"it has {size} bytes, but the limit for such a file is {MAX_JSON_BYTES}")
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise Problem(f"it is not valid JSON ({error})") from None
        if not isinstance(values, dict):
            raise Problem("it must hold a JSON object")
    return values


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * log(max(factor, 1))


def attention_interval(recurrent: list[bool], layers: int) -> int | None:
    """The interval that gives these kinds of layers, if there is one."""
    interval = [*recurrent, False].index(False) + 1
    regular = all(kind == bool((layer + 1) % interval) for layer, kind in enumerate(recurrent))
    return interval if regular and len(recurrent) == layers else None


def checked(config: Config) -> Config:
    if config.heads % config.kv_heads:
        raise Problem(f"its {config.heads} heads cannot share {config.kv_heads} key and value heads evenly")
    if config.rope_dims % 2 or config.rope_dims > config.head_dim:
        raise Problem(
            f"RoPE turns {config.rope_dims} dimensions, but that must be even "
            f"and at most the head size, {config.head_dim}"
        )
    if config.rope_theta <= 1:
        raise Problem(f"the RoPE base is {config.rope_theta}, but must be above 1")
    if (sizes := config.recurrence) and sizes.value_heads % sizes.key_heads:
        raise Problem(
            f"its {sizes.value_heads} DeltaNet value heads cannot share {sizes.key_heads} key heads"
        )
    if sizes and sizes.head_dim not in DELTA_HEAD_DIMS:
        raise Problem(
            f"its DeltaNet heads have size {sizes.head_dim}, but must have one of {DELTA_HEAD_DIMS}"
        )
    return config
