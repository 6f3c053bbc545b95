"""A `tokenizer.json` and its companions as GGUF keys.

GGUF names its ways of splitting text instead of describing them. So each name is tried, and the keys are
accepted only if the tokenizer that they describe gives the same tokens for a text made to tell them apart.
"""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
import tokenizers

from tritwise.errors import ModelError
from tritwise.text.gguf import CONTROL, NORMAL, SPLITTINGS, UNKNOWN, USER_DEFINED, tokenizer_from_gguf
from tritwise.text.tokenizer import TURN_ENDS, Tokenizer

PREFIX = "tokenizer.ggml."
UNUSED, BYTE = 5, 6  # more values of `token_type`
NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
PROBE = (
    "It's 1234567 o'clock, THEY'LL say: 3.14 + 22 = x1y22z333!\n\n"
    "  def f(a_b,c):\r\n\treturn `a`<=b|~c ($5)...  \n"
    'Größe naïve été Привет 你好、世界。 नमस्ते สวัสดี 🙂🙂 a-b "q" /usr/bin.Hello   world\n'
)
SAMPLED_TOKENS = 4000


def tokenizer_keys(tokenizer: Tokenizer, rows: int) -> dict[str, Any]:
    """`rows` is the size of the embedding, to which the vocabulary is padded."""
    described = json.loads(tokenizer.inner.to_str())["model"]
    if described["type"] != "BPE":
        raise ModelError(
            f"The tokenizer's model is {described['type']}, but only BPE can be written to GGUF."
        )
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in described["merges"]]
    tokens, types = _tokens(tokenizer, rows)
    keys: dict[str, Any] = {"tokens": tokens, "token_type": types, "add_bos_token": bool(tokenizer.leading)}
    keys |= _special_ids(tokenizer, tokens)
    if described.get("byte_fallback"):
        candidates = iter([_sentence_piece(tokenizer, tokens, types, merges)])
    else:
        candidates = _byte_level(tokenizer, merges, bool(described.get("ignore_merges")))

    uses = {"default": "tokenizer.chat_template"}
    templates = {
        uses.get(use, f"tokenizer.chat_template.{use}"): text for use, text in tokenizer.templates.items()
    }
    sample = np.flatnonzero(types == NORMAL)[:: max(1, rows // SAMPLED_TOKENS)].tolist()
    text = unicodedata.normalize("NFC", PROBE + tokenizer.decode(sample))  # see `composes_accents`
    for candidate in candidates:
        metadata = {PREFIX + key: value for key, value in (candidate | keys).items()} | templates
        if tokenizer_from_gguf(metadata).encode(text) == tokenizer.encode(text):
            return metadata
    raise ModelError(
        "The tokenizer splits or normalises text in a way that GGUF has no name for, so the file would read "
        f"prompts wrongly. The known ways are SentencePiece's and {', '.join(_splittings())}."
    )


def stock_splitting(metadata: dict[str, Any]) -> dict[str, str]:
    """llama.cpp does not know "falcon_e". "falcon" differs in its runs of digits, which no merge may join."""
    merges = metadata.get(PREFIX + "merges", ())
    if metadata.get(PREFIX + "pre") == "falcon_e" and not re.search("[0-9]", "".join(merges)):
        return {PREFIX + "pre": "falcon"}
    return {}


def composes_accents(tokenizer: Tokenizer) -> bool:
    """As Qwen's does (NFC). GGUF has no key for it, so no file of such a model does."""
    return tokenizer.encode("e\u0301") == tokenizer.encode("\u00e9")


def _tokens(tokenizer: Tokenizer, rows: int) -> tuple[list[str], np.ndarray]:
    tokens, types = [f"[PAD{token}]" for token in range(rows)], np.full(rows, UNUSED, np.int32)
    for text, token in tokenizer.inner.get_vocab(with_added_tokens=True).items():
        if token >= rows:
            raise ModelError(f"The tokenizer has the token {token}, but the embedding has only {rows} rows.")
        tokens[token], types[token] = text, NORMAL
    for token, entry in tokenizer.inner.get_added_tokens_decoder().items():
        if entry.special:
            types[token] = CONTROL
        elif not tokenizer.is_respelled(token):
            types[token] = USER_DEFINED
    return tokens, types


def _special_ids(tokenizer: Tokenizer, tokens: list[str]) -> dict[str, int]:
    found = {NAMED[name]: tokenizer.inner.token_to_id(text) for name, text in tokenizer.named.items()}
    ids = {name: token for name, token in found.items() if token is not None}
    stops = sorted(token for token in tokenizer.stops - {ids.get("eos")} if 0 <= token < len(tokens))
    free = [name for name in ("eos", "eot", "eom") if name not in ids]
    needed = [token for token in stops if tokens[token] not in TURN_ENDS]  # readers know those by their text
    if len(needed) > len(free):
        raise ModelError(f"The model has {len(tokenizer.stops)} stop tokens, but GGUF holds only three.")
    ids |= zip(free, needed if "eos" in ids else needed or stops[:1], strict=False)
    return {f"{name}_token_id": token for name, token in ids.items()}


def _sentence_piece(
    tokenizer: Tokenizer, tokens: list[str], types: np.ndarray, merges: list
) -> dict[str, Any]:
    """A piece scores by the first merge that makes it. Marks bytes and the unknown token in `types`."""
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    for token, text in enumerate(tokens):
        if re.fullmatch("<0x[0-9A-F]{2}>", text):
            types[token] = BYTE
        elif text == tokenizer.named.get("unk_token"):
            types[token] = UNKNOWN
    scores = np.array([-ranks.get(text, len(merges)) for text in tokens], np.float32)
    return {
        "model": "llama",
        "pre": "default",
        "scores": scores,
        "add_space_prefix": tokenizer.prepends_space,
    }


def _splittings() -> dict[str, Any]:
    """Each under the first of its names."""
    names = {splitting: name for name, splitting in reversed(SPLITTINGS.items())}
    return {name: splitting for splitting, name in reversed(names.items())}


def _byte_level(tokenizer: Tokenizer, merges: list, whole_words: bool) -> Iterator[dict[str, Any]]:
    """For each name that cuts ASCII as `tokenizer` does; first for those that cut the whole probe so."""

    def cuts(inner: tokenizers.Tokenizer) -> list[Any]:
        texts = PROBE.encode("ascii", "ignore").decode(), PROBE
        splitter = inner.pre_tokenizer
        return [splitter and [word for word, _ in splitter.pre_tokenize_str(text)] for text in texts]

    own, listed, differs = cuts(tokenizer.inner), [" ".join(merge) for merge in merges], {}
    for name, splitting in _splittings().items():
        bare = {PREFIX + "model": "gpt2", PREFIX + "pre": name, PREFIX + "tokens": ["a"]}
        theirs = cuts(tokenizer_from_gguf(bare).inner)
        if splitting.whole_words >= whole_words and theirs[0] == own[0]:
            differs[name] = theirs != own
    for name in sorted(differs, key=differs.__getitem__):
        yield {"model": "gpt2", "pre": name, "merges": listed}
