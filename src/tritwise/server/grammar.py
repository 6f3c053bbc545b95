"""Holds a reply to a JSON schema or to well-formed tool calls, through llguidance."""

import json
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tritwise.errors import ArgumentError
from tritwise.runtime import Model

Schema = Mapping[str, Any]

MAX_GRAMMAR_CHARACTERS = 256 << 10
_LIMITS = LLParserLimits(verbose_errors=False)
# Left free, a small model can write white space until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_TERMINALS = r"""
TEXT: /(.|\n)*/
BLANK: /\n{1,2}/
thought[lazy]: TEXT "</think>"
text_then_tag[lazy]: TEXT "<tool_call>"
"""


def json_rule(schema: Schema, exact: bool = True) -> str:
    """With `exact`, a keyword that cannot be enforced is an error."""
    return "%json " + json.dumps({**schema, "x-guidance": {**_LAYOUT, "lenient": not exact}})


def reply_grammar(
    answer: str | None,
    calls: Mapping[str, str],
    *,
    must_call: bool = False,
    parallel: bool = True,
    may_reason: bool = False,
    in_reasoning: bool = False,
) -> str:
    """A turn as `ReplyReader` reads it, in Lark.

    `answer` is a `json_rule`, or None for any text. `calls` has one for the arguments of each tool.
    """
    rules, turns = [], []
    if answer:
        rules.append(f"answer: {answer}")
    if calls:
        rules += [f"arguments_{index}: {rule}" for index, rule in enumerate(calls.values())]
        heads = [json.dumps(f'\n{{"name": {json.dumps(name)}, "arguments": ') for name in calls]
        choices = " | ".join(f"{head} arguments_{index}" for index, head in enumerate(heads))
        rules.append(rf'call: ({choices}) "}}\n</tool_call>"')
        tag = '"<tool_call>"' if must_call or answer else "text_then_tag"
        turns.append(f"{tag} call" + (r' ("\n<tool_call>" call)*' if parallel else ""))
    if not must_call:
        turns.append("answer" if answer else "TEXT")
    opening = ""
    if in_reasoning:
        opening = "thought BLANK?" if must_call or answer else "thought"
    elif may_reason and (must_call or answer):  # free text covers reasoning as it is
        opening = '("<think>" thought BLANK?)?'
    return "\n".join([f"start: {opening} ({' | '.join(turns)})", *rules, _TERMINALS])


class Matcher:
    """The `Constraint` of one reply."""

    def __init__(self, inner: LLMatcher, words: int) -> None:
        self._inner, self._words = inner, words
        self._update()

    def accept(self, token: int) -> None:
        self._inner.consume_token(token)
        self._update()

    def copy(self) -> "Matcher":
        return Matcher(self._inner.deep_copy(), self._words)

    def _update(self) -> None:
        self.allowed = np.frombuffer(self._inner.compute_bitmask(), np.uint32)[: self._words].copy()
        if self._inner.is_error() or not self.allowed.any():
            reason = " ".join(self._inner.get_error().partition("\n   ")[0].split())
            raise ArgumentError(f"The schema cannot be enforced: {reason:.300}")


class Grammars:
    """Compiles grammars for one model. Its vocabulary is indexed when the first is needed."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def compile(self, grammar: str) -> Matcher:
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise ArgumentError(
                f"The schemas have {len(grammar)} characters, but the limit is {MAX_GRAMMAR_CHARACTERS}."
            )
        with self._lock:
            if self._tokenizer is None:
                vocabulary = _Vocabulary(self._model)
                self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=vocabulary.ends)
        inner = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=_LIMITS)
        return Matcher(inner, -(-self._model.config.vocabulary // 32))


class _Vocabulary:
    """The tokens as a reply spells them, so that the grammar sees what the client will."""

    bos_token_id = None

    def __init__(self, model: Model) -> None:
        tokenizer = self._tokenizer = model.tokenizer
        self.ends = sorted(tokenizer.stops)
        if not self.ends:
            raise ArgumentError("This model has no token that ends a text, so it cannot follow a schema.")
        self.eos_token_id = self.ends[0]
        pieces = [
            b"" if token in tokenizer.stops else tokenizer.piece(token)
            for token in range(model.config.vocabulary)
        ]
        self.special_token_ids = [token for token, piece in enumerate(pieces) if not piece]
        self.tokens = [piece or b"<[%d]>" % token for token, piece in enumerate(pieces)]
        self._by_bytes = {piece: token for token, piece in enumerate(pieces) if len(piece) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """Tokens for text that the grammar forces. They must spell it exactly, whatever is normalised."""
        tokenizer = self._tokenizer
        lead = "\x02" if tokenizer.prepends_space else ""  # takes the space, and joins with nothing
        tokens = tokenizer.encode(
            lead + tokenizer.quote(data.decode(errors="replace"), tags=False), bos=False
        )
        tokens = tokens[len(tokenizer.encode(lead, bos=False)) :]
        if b"".join(self.tokens[token] for token in tokens) == data:
            return tokens
        return [
            self._by_bytes[byte] for at in range(len(data)) if (byte := data[at : at + 1]) in self._by_bytes
        ]
