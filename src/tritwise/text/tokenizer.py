"""A model's tokenizer, whichever file it came from."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cached_property

import tokenizers
from tokenizers import AddedToken, normalizers

from tritwise.checkpoints.problems import brief
from tritwise.errors import ArgumentError, DTypeError, ModelError

SPACE_MARK = "▁"  # SentencePiece's space
TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>")
REPLY_MARKS = ("<think>", "</think>", "<tool_call>", "</tool_call>")  # read back even if they are control

# Special tokens are looked for before normalisation. So these noncharacters, put inside the text of one,
# hide it; the normaliser then takes them out again, and it is encoded as the plain text that it was.
_VEIL = "\ufdd0\ufdef\ufdd1"
_TAG = re.compile(r"<.+>|\[.+\]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_alphabet() -> dict[int, int]:
    """Byte-level BPE spells a printable byte as itself, and the n-th other byte as character 256 + n."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    return {256 + n: byte for n, byte in enumerate(sorted(set(range(256)) - printable))}


_BYTE_ALPHABET = _byte_alphabet()


class Tokenizer:
    def __init__(
        self,
        inner: tokenizers.Tokenizer,
        *,
        named: Mapping[str, str],
        add_bos: bool,
        stops: Iterable[int],
        templates: Mapping[str, str],
    ) -> None:
        """`named` has the text of "bos_token" and the like; `templates` has "default" and "tool_use"."""
        self.inner, self.named, self.templates = inner, dict(named), dict(templates)
        self.template = self.templates.get("default")
        for source in self.templates.values():
            if not isinstance(source, str):
                raise ModelError(f"The model's chat template is {brief(source)}, but must be text.")
        self._byte_level = _is_byte_level(inner)
        inner.no_padding()
        inner.no_truncation()
        if hasattr(inner.model, "_resize_cache"):  # each thread would keep users' words, megabytes of them
            inner.model._resize_cache(0)
        unveil = normalizers.Replace(_VEIL, "")
        inner.normalizer = normalizers.Sequence([unveil, inner.normalizer]) if inner.normalizer else unveil

        added = inner.get_added_tokens_decoder()
        self._added = {token: entry.content for token, entry in added.items()}
        self._control = {token for token, entry in added.items() if entry.special}
        self._tags = {token for token, text in self._added.items() if _TAG.fullmatch(text)}
        late = [added[token] for token in self._control | self._tags if added[token].normalized]
        inner.add_tokens([_matched_before_normalisation(entry) for entry in late])

        bos = inner.token_to_id(named["bos_token"]) if "bos_token" in named else None
        self.leading: list[int] = [bos] if add_bos and bos is not None else []
        ends = {token for token in self._control if self._added[token] in TURN_ENDS}
        self.stops = frozenset(stops) | ends
        for token in self.stops:
            if type(token) is not int or token < 0:
                raise ModelError(f"The model's eos_token_id is {brief(token)}, but must be a token's number.")
        self._pieces: dict[int, bytes] = {}

    def encode(self, text: str, bos: bool = True) -> list[int]:
        """Special tokens in `text` count as such, unless it was quoted."""
        tokens: list[int] = self.inner.encode_batch_fast([_checked(text)], add_special_tokens=False)[0].ids
        return tokens if not bos or tokens[:1] == self.leading else self.leading + tokens

    def quote(self, text: str, tags: bool = True) -> str:
        """Make `encode` take control tokens as plain text, and with `tags` also the likes of <think>."""
        pattern = self._tags_and_controls if tags else self._controls
        return pattern.sub(rf"\g<0>{_VEIL}", _checked(text))

    def piece(self, token: int) -> bytes:
        """What a token adds to a reply. It may be part of a character."""
        if token not in self._pieces:
            self._pieces[token] = self._spell(token)
        return self._pieces[token]

    def decode(self, tokens: Iterable[int]) -> str:
        text = b"".join(map(self.piece, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.prepends_space else text

    @cached_property
    def prepends_space(self) -> bool:
        """Whether encoding puts a space before the text, which decoding must take away."""
        return b"".join(map(self.piece, self.encode("a"))) == b" a"

    def is_respelled(self, token: int) -> bool:
        """Whether an added token is in the byte alphabet, as Falcon3's line feed is. Most are plain text."""
        meant = _from_byte_alphabet(text := self._added[token]).decode(errors="replace")
        return self._byte_level and meant != text and self.encode(meant, bos=False) == [token]

    def _spell(self, token: int) -> bytes:
        text = self._added.get(token) or self.inner.id_to_token(token) or ""  # a head may have spare rows
        if token in self._control and text not in REPLY_MARKS:
            return b""
        if self._byte_level:
            is_plain = token in self._added and not self.is_respelled(token)
            return text.encode() if is_plain else _from_byte_alphabet(text)
        if byte := _BYTE_TOKEN.fullmatch(text):
            return bytes.fromhex(byte[1])
        return text.replace(SPACE_MARK, " ").encode()

    @cached_property
    def _controls(self) -> re.Pattern[str]:
        return self._first_characters(self._control)

    @cached_property
    def _tags_and_controls(self) -> re.Pattern[str]:
        return self._first_characters(self._control | self._tags)

    def _first_characters(self, tokens: set[int]) -> re.Pattern[str]:
        """Matches the first character of each occurrence, so that overlapping ones are all found."""
        rests: dict[str, list[str]] = {}  # by first character, which a search can skip to
        for text in filter(None, map(self._added.get, tokens)):
            rests.setdefault(text[0], []).append(re.escape(text[1:]))
        starts = (f"{re.escape(first)}(?={'|'.join(each)})" for first, each in rests.items())
        return re.compile("|".join(starts) or "(?!)")


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise DTypeError(f"Expected text, but got {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"The text is not valid Unicode at character {error.start}.") from None
    return text


def _is_byte_level(inner: tokenizers.Tokenizer) -> bool:
    decoder = json.loads(inner.decoder.__getstate__()) if inner.decoder else {"type": "none"}
    kinds = {step["type"] for step in decoder.get("decoders", [decoder])}
    if not kinds & {"ByteLevel", "ByteFallback", "Metaspace"}:
        raise ModelError(
            f"The tokenizer's decoder is {', '.join(sorted(kinds))}, but only byte-level BPE and "
            "SentencePiece tokenizers are supported."
        )
    return "ByteLevel" in kinds


def _matched_before_normalisation(entry: AddedToken) -> AddedToken:
    kept = {name: getattr(entry, name) for name in ("single_word", "lstrip", "rstrip", "special")}
    return AddedToken(entry.content, normalized=False, **kept)


def _from_byte_alphabet(text: str) -> bytes:
    try:
        return text.translate(_BYTE_ALPHABET).encode("latin-1")
    except UnicodeEncodeError:  # a filler entry, which was never spelled in that alphabet
        return text.encode()
