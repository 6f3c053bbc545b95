"""How tokens are drawn and when a reply ends: checked once, with each model's own defaults."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from tritwise.checkpoints.checkpoint import Checkpoint
from tritwise.checkpoints.problems import brief
from tritwise.checkpoints.settings import read_json
from tritwise.errors import ArgumentError, ModelError

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024


@dataclass(frozen=True)
class Options:
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on every token of the prompt and of the reply so far
    seed: int | None = None  # None draws a new one for each reply
    stop: tuple[str, ...] = ()  # the reply ends before the first of these
    ignore_eos: bool = False  # go on past the model's own end of text

    def __post_init__(self) -> None:
        for name, (kind, holds, rule) in _RULES.items():
            value = getattr(self, name)
            if not (isinstance(value, kind) and holds(value)):
                raise ArgumentError(f"{name} is {brief(value)}, but must be {rule}.")

    def updated(self, changes: Mapping[str, Any]) -> "Options":
        """A copy with the `changes` that are not None."""
        names = [field.name for field in fields(self)]
        for name in changes.keys() - names:
            raise ArgumentError(f"Unknown option {name!r}. Choose from max_tokens, {', '.join(names)}.")
        changes = {name: value for name, value in changes.items() if value is not None}
        if isinstance(stop := changes.get("stop"), str | list):
            changes["stop"] = (stop,) if isinstance(stop, str) else tuple(stop)
        return replace(self, **changes)


def _are_stops(stops: tuple[Any, ...]) -> bool:
    return len(stops) <= MAX_STOPS and all(
        isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH for s in stops
    )


_RULES: dict[str, tuple[Any, Callable[[Any], bool], str]] = {
    "temperature": (Real, lambda x: 0 <= x <= 1000, "a number from 0 to 1000"),
    "top_k": (Integral, lambda x: x >= 0, "a whole number, or 0 to keep every token"),
    "top_p": (Real, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (Real, lambda x: 0 <= x <= 1, "a number from 0 to 1"),
    "repetition_penalty": (Real, lambda x: 0.01 <= x <= 100, "a number from 0.01 to 100, where 1 is none"),
    "seed": (Integral | None, lambda x: True, "a whole number"),
    "stop": (tuple, _are_stops, f"up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters"),
    "ignore_eos": (bool, lambda x: True, "True or False"),
}

_BONSAI = Options(temperature=0.5, top_k=20, top_p=0.85)
_BONSAI_27B = Options(temperature=0.7, top_k=20, top_p=0.95)
_BONSAI_2 = Options(temperature=1.0, top_k=20, top_p=0.95)
_BITNET_2B4T = Options(temperature=0.6, top_k=50, top_p=0.9)
_LLAMA_CPP = Options(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)
_TRANSFORMERS = Options(temperature=1.0, top_k=50)  # what generation_config.json leaves unsaid
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")  # what a model may recommend
GGUF_KEYS = dict(zip(SAMPLING, ("temp", "top_k", "top_p", "min_p", "penalty_repeat"), strict=True))


def is_bonsai(checkpoint: Checkpoint) -> bool:
    """First-generation Bonsai is the one Qwen3 whose vocabulary is not padded."""
    return checkpoint.config.family == "qwen3" and checkpoint.config.vocabulary == 151669


def _makers_options(checkpoint: Checkpoint) -> Options:
    if is_bonsai(checkpoint):
        return _BONSAI
    if checkpoint.config.family == "qwen35":
        return _BONSAI_2 if checkpoint.rotations else _BONSAI_27B
    return _BITNET_2B4T if checkpoint.config.gate == "relu2" else _LLAMA_CPP


def recommended_options(checkpoint: Checkpoint) -> Options:
    """What the model's files ask for; failing that its makers' advice; failing that llama.cpp's defaults."""
    base = _makers_options(checkpoint)
    stated = {name: checkpoint.metadata.get(f"general.sampling.{key}") for name, key in GGUF_KEYS.items()}
    if checkpoint.folder:
        settings = read_json(checkpoint.folder / "generation_config.json")
        stated = {name: settings.get(name) for name in SAMPLING}
        if "do_sample" in settings:
            base = _TRANSFORMERS
            stated["temperature"] = stated["temperature"] if settings["do_sample"] else 0.0
    if isinstance(stated["top_k"], int) and stated["top_k"] == -1:  # another way to say "all"
        stated["top_k"] = 0
    try:
        return base.updated(stated)
    except ArgumentError as error:
        raise ModelError(f"{checkpoint.name} recommends an impossible setting: {error}") from None
