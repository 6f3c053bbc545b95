"""The tokenizer that a GGUF's `tokenizer.ggml.*` keys describe, built as llama.cpp reads them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from tritwise.checkpoints.problems import brief
from tritwise.errors import ModelError
from tritwise.text.tokenizer import SPACE_MARK, TURN_ENDS, Tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # values of `token_type`


class Splitting(NamedTuple):
    """How byte-level BPE cuts text into words: by each pattern in turn."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    add_bos: bool = False  # unless the file says


def _llama_pattern(letters: str, digits: str) -> str:
    return (
        rf"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS, _PUNCTUATION = r"\p{N}", "[0-9]{3}", r"[\p{P}$+<=>^~|`]+"
_SPLITTINGS = {
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): Splitting(
        (_llama_pattern(r"\p{L}", r"\p{N}{1,3}"),), whole_words=True, add_bos=True
    ),
    ("qwen2", "deepseek-r1-qwen"): Splitting((_llama_pattern(r"\p{L}", _DIGIT),)),
    ("qwen35",): Splitting((_llama_pattern(r"\p{L}\p{M}", _DIGIT),)),
    ("gpt-2", "olmo", "mpt"): Splitting((_GPT2,)),
    ("smollm", "starcoder", "refact", "command-r"): Splitting((_DIGIT, _GPT2)),
    ("falcon",): Splitting((_PUNCTUATION, _GPT2, _THREE_DIGITS)),
    ("falcon_e",): Splitting((_PUNCTUATION, _GPT2, "[0-9]")),
    ("default",): Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", _THREE_DIGITS)),
}
SPLITTINGS = {name: splitting for names, splitting in _SPLITTINGS.items() for name in names}
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


def tokenizer_from_gguf(metadata: Mapping[str, Any]) -> Tokenizer:
    def key(name: str, default: Any = None) -> Any:
        return metadata.get(f"tokenizer.ggml.{name}", default)

    tokens, kind = list(key("tokens")), key("model")
    types = np.array(key("token_type", [NORMAL] * len(tokens)))
    if types.shape != (len(tokens),):
        raise ModelError(f"The tokenizer has {len(tokens)} tokens, but {types.size} token types.")
    vocabulary = dict(zip(tokens, range(len(tokens)), strict=True))
    ids = {"bos": 1, "eos": 2, "unknown": 0} if kind == "llama" else {}
    for name in (*_NAMED, "eot", "eom"):
        if 0 <= (token := int(key(f"{name}_token_id", -1))) < len(tokens):
            ids[name] = token
    stops = [ids[name] for name in ("eos", "eot", "eom") if name in ids]
    types[[vocabulary[text] for text in TURN_ENDS if text in vocabulary]] = CONTROL  # some files forget

    if kind == "gpt2":
        splitting = _splitting(key("pre"))
        plain = [tokens[token] for token in np.flatnonzero(types == USER_DEFINED)]
        inner, add_bos = _byte_level(vocabulary, plain, key("merges", ()), splitting), splitting.add_bos
    elif kind == "llama":
        scores = np.asarray(key("scores", np.zeros(len(tokens))))
        ranked = [tokens[token] for token in np.argsort(-scores, kind="stable") if types[token] == NORMAL]
        inner = _sentence_piece(vocabulary, ranked, tokens[ids["unknown"]], key("add_space_prefix", True))
        add_bos = True
    else:
        raise ModelError(
            f"tokenizer.ggml.model is {brief(kind)}, but only 'gpt2' (byte-level BPE) and 'llama' "
            "(SentencePiece) are supported."
        )
    added = np.flatnonzero(np.isin(types, (UNKNOWN, CONTROL, USER_DEFINED)))
    inner.add_tokens(
        [
            AddedToken(tokens[each], special=bool(types[each] != USER_DEFINED), normalized=False)
            for each in added
        ]
    )
    templates = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return Tokenizer(
        inner,
        named={variable: tokens[ids[name]] for name, variable in _NAMED.items() if name in ids},
        add_bos=bool(key("add_bos_token", add_bos)),
        stops=stops,
        templates={use: metadata[name] for use, name in templates.items() if metadata.get(name)},
    )


def _splitting(name: str | None) -> Splitting:
    if name not in SPLITTINGS:
        raise ModelError(
            f"tokenizer.ggml.pre is {'missing' if name is None else brief(name)}, and a guess would split "
            f"text wrongly. Convert the model again; the supported values are {', '.join(SPLITTINGS)}."
        )
    return SPLITTINGS[name]


def _byte_level(
    vocabulary: dict[str, int], plain: Sequence[str], merges: Sequence[str], splitting: Splitting
) -> tokenizers.Tokenizer:
    """`plain` tokens are stored as their text, but merges name them in the byte alphabet."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    for text in plain:
        for spelled, _ in to_bytes.pre_tokenize_str(text):
            vocabulary.setdefault(spelled, vocabulary[text])
    pairs = [merge.partition(" ")[::2] for merge in merges]
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=splitting.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    inner.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    inner.decoder = decoders.ByteLevel()
    return inner


def _sentence_piece(
    vocabulary: dict[str, int], ranked: list[str], unknown: str, prepend_space: bool
) -> tokenizers.Tokenizer:
    """SentencePiece joins the neighbours that make the best-scoring piece, however that piece is cut."""
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in ranked
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, pairs, unk_token=unknown, byte_fallback=True))
    prepend = [normalizers.Prepend(SPACE_MARK)] if prepend_space else []
    inner.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", SPACE_MARK)])
    inner.decoder = decoders.Sequence([decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback()])
    return inner
