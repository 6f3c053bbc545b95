"""`tritwise check MODEL`: does this device run this model as the NumPy definition does?"""

from collections.abc import Iterator

import numpy as np

from tritwise.backends import get_backend
from tritwise.cli.options import open_model
from tritwise.cli.output import print_aside
from tritwise.runtime import Model
from tritwise.runtime.options import Options
from tritwise.runtime.request import Request
from tritwise.runtime.scoring import divergence
from tritwise.step import MAX_ROWS
from tritwise.text import has_tokenizer

PROMPT_LENGTHS = (*range(1, 10), 31, 32, 33, MAX_ROWS + 1)  # around the sizes at which kernels change
REFERENCE_TOKENS = 48
# Mean KL divergence in nats. On SmolLM2, rounding to int8 costs 0.003 by blocks and 0.03 by tokens.
MAX_DIVERGENCE = {"float": 0.02, "int8_per_token": 0.06}
TEXT = (
    "The tide rises twice a day because the Moon pulls harder on the near side of the Earth than on the "
    "far side. In 1687, Newton worked out why; sailors had kept tables of it for centuries before him. "
)


def check_model(model: str, device: str = "auto") -> bool:
    loaded = open_model(model, device)
    print(f"{loaded.checkpoint.name} on {get_backend(loaded.device).describe()}")
    passed = True
    for name, value, limit in _checks(loaded):
        passed &= (holds := bool(value <= limit))
        print(f"{'ok' if holds else 'FAILED':8}{name}: {value:.2g} (limit {limit:g})", flush=True)
    return passed


def _checks(model: Model) -> Iterator[tuple[str, float, float]]:
    limit = MAX_DIVERGENCE[model.config.rule]
    lengths = [length for length in PROMPT_LENGTHS if length < model.config.context]
    tokens = _tokens(model, lengths[-1])
    count = min(REFERENCE_TOKENS, len(tokens))
    stepped: dict[int, np.ndarray] = {}

    def keep(position: int, logits: np.ndarray) -> None:
        if position < count or position + 1 in lengths:
            stepped[position] = logits[0]

    model.engine.score(tokens, 0, keep, rows=1)
    prompted, regret = [], 0.0
    for length in lengths:
        prompted.append(_next_token(model, tokens[:length], logits=True)[1])
        regret = max(regret, prompted[-1].max() - prompted[-1][_next_token(model, tokens[:length])[0]])
    decoded = np.stack([stepped[length - 1] for length in lengths])
    yield "KL divergence of whole prompts from decoding", divergence(decoded, np.stack(prompted)), limit
    yield "greedy token's distance below the top logit", regret, 0.1

    print_aside("Running the model in NumPy, which takes about a minute for each billion weights.")
    expected = Model(model.checkpoint, "reference").logits(tokens[:count])
    decoded = np.stack([stepped[position] for position in range(count)])
    yield "KL divergence of decoding from NumPy", divergence(expected, decoded), limit
    yield "KL divergence of a prompt from NumPy", divergence(expected, model.logits(tokens[:count])), limit


def _tokens(model: Model, count: int) -> list[int]:
    if has_tokenizer(model.checkpoint):
        return model.tokenize(TEXT * count)[:count]
    return np.random.default_rng(0).integers(model.config.vocabulary, size=count).tolist()


def _next_token(model: Model, prompt: list[int], logits: bool = False) -> tuple[int, np.ndarray]:
    model.engine.forget()
    (token,) = model.engine.tokens(Request(prompt, 1, Options(), model.config.vocabulary, logits=logits))
    return token.id, np.asarray(token.logits)
