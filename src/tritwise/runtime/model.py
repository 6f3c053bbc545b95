"""A loaded model, as users hold it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any, get_args, overload

import numpy as np

from tritwise.backends import backend_for, get_backend
from tritwise.backends.base import Backend
from tritwise.checkpoints.checkpoint import Checkpoint
from tritwise.errors import ArgumentError, DeviceError, DTypeError, ModelError
from tritwise.models.decoder import record
from tritwise.plan import Plan, Rule
from tritwise.progress import show_compilation
from tritwise.runtime.engine import Engine
from tritwise.runtime.options import Options, is_bonsai, recommended_options
from tritwise.runtime.request import Request
from tritwise.runtime.scoring import perplexity
from tritwise.runtime.stream import Stream, read_all
from tritwise.step import PAGE_TOKENS
from tritwise.text import has_tokenizer, load_tokenizer
from tritwise.text.reader import ReplyForm, ReplyReader
from tritwise.text.reply import Reply
from tritwise.text.template import ChatTemplate
from tritwise.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | np.ndarray
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None

CONTINUATION_TOKENS = 256  # raw text need never end by itself
MAX_CHARACTERS_PER_TOKEN = 32
PIECE_CHARACTERS = 1 << 17


class ContextError(ArgumentError):
    """A prompt and its reply do not fit in the model's context."""


def load(
    source: str | os.PathLike[str],
    device: Any = "auto",
    *,
    activations: Rule | None = None,
    context: int | None = None,
) -> "Model":
    """Open a GGUF file, a folder, a hub repository or a short name such as "bonsai-1.7b".

    `activations` overrides how the inputs of the projections are rounded, and `context` lowers the
    longest sequence.
    """
    from tritwise.checkpoints import open_checkpoint

    get_backend(device)  # a wrong device should not cost a download
    return Model(open_checkpoint(source), device, activations=activations, context=context)


class Model:
    """Safe to use from several threads, whose requests then share steps.

    Every method that writes text takes the fields of `Options` as keywords, over `self.defaults`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: Any = "auto",
        *,
        activations: Rule | None = None,
        context: int | None = None,
    ) -> None:
        if activations not in (None, *get_args(Rule)):
            raise ArgumentError(
                f"Unknown activations {activations!r}. Choose from {', '.join(get_args(Rule))}."
            )
        self.checkpoint = checkpoint
        if context is not None:
            _check_count("context", context, 2, checkpoint.config.context)
            checkpoint = replace(checkpoint, config=replace(checkpoint.config, context=int(context)))
        self.config = checkpoint.config
        self.defaults: Options = recommended_options(checkpoint)
        plan = record(checkpoint, activations)
        backend = backend_for(plan, device)
        self.device = backend.name
        _check_memory(checkpoint, plan, backend)
        show_compilation()
        self.engine = Engine(backend.compile(plan), plan)

    def __repr__(self) -> str:
        return f"<Model {self.checkpoint.name!r}, {self.config.family}, on {self.device}>"

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.checkpoint)

    @cached_property
    def template(self) -> ChatTemplate:
        if not self.tokenizer.template:
            raise ModelError(
                f"{self.checkpoint.name} has no chat template, so it is probably a base model. "
                "Use generate, or `tritwise run`, to continue text."
            )
        return ChatTemplate(self.tokenizer)

    @property
    def max_characters(self) -> int:
        """A longer prompt is refused unread."""
        return max(1 << 20, MAX_CHARACTERS_PER_TOKEN * self.config.context)

    def tokenize(self, text: str) -> list[int]:
        """The tokens that `generate` reads for `text`: special tokens count, and BOS is there once."""
        return self.tokenizer.encode(text)

    def detokenize(self, tokens: Sequence[int] | np.ndarray) -> str:
        """The text of `tokens`, without the control tokens."""
        return self.tokenizer.decode(self._ids(tokens))

    @overload
    def generate(self, prompt: Prompt, max_tokens: int | None = ..., **options: Any) -> Reply: ...

    @overload
    def generate(
        self, prompt: Sequence[Prompt], max_tokens: int | None = ..., **options: Any
    ) -> list[Reply]: ...

    def generate(self, prompt: Any, max_tokens: int | None = CONTINUATION_TOKENS, **options: Any) -> Any:
        """Continue raw text or token ids. A list of prompts runs as one batch and gives a list of replies."""
        many = isinstance(prompt, list | tuple) and not (prompt and isinstance(prompt[0], Integral))
        prompts = [self.prompt_ids(each) for each in (prompt if many else [prompt])]
        settings = self.defaults.updated(options)
        replies = read_all(self.engine, (self.start(each, max_tokens, settings) for each in prompts))
        return replies if many else replies[0]

    def stream(self, prompt: Prompt, max_tokens: int | None = CONTINUATION_TOKENS, **options: Any) -> Stream:
        """`generate`, piece by piece."""
        return self.start(self.prompt_ids(prompt), max_tokens, self.defaults.updated(options))

    def chat(self, messages: Messages, max_tokens: int | None = None, **options: Any) -> Reply:
        """The assistant's next turn. Takes `tools` and `thinking` too, as `stream_chat` does."""
        return read_all(self.engine, [self.stream_chat(messages, max_tokens, **options)])[0]

    def stream_chat(
        self,
        messages: Messages,
        max_tokens: int | None = None,
        *,
        tools: Tools = None,
        thinking: bool | None = None,
        **options: Any,
    ) -> Stream:
        """`chat`, piece by piece. Messages and tools are in OpenAI's form."""
        settings = self.defaults.updated(options)
        prompt, form = self.chat_prompt(messages, tools, thinking)
        return self.start(prompt, max_tokens, settings, form)

    def chat_prompt(
        self, messages: Messages, tools: Tools, thinking: bool | None
    ) -> tuple[list[int], ReplyForm]:
        """The tokens that `chat` reads, and what to expect in the reply."""
        if thinking is None and is_bonsai(self.checkpoint):
            thinking = False
        text = self.template.render(messages, tools, thinking)
        return self.prompt_ids(text), self.template.reply_form(text, tools)

    def logits(self, tokens: Prompt) -> np.ndarray:
        """float32 [tokens, vocabulary]: row t scores the token after the first t + 1."""
        ids = self.prompt_ids(tokens, spare=0)
        out = np.empty((len(ids), self.config.vocabulary), np.float32)
        self.engine.score(ids, 0, lambda start, rows: np.copyto(out[start : start + len(rows)], rows))
        return out

    def perplexity(self, text: Prompt, window: int = 512) -> float:
        """Over every token after the first, read in windows that each start afresh."""
        ids = self.tokenize(text) if isinstance(text, str) else self._ids(text)
        _check_count("window", window, 2, None)
        leading = self.tokenizer.leading if has_tokenizer(self.checkpoint) else []
        bos = leading if ids[:1] == leading else []
        return perplexity(self.engine, ids, min(window, self.config.context), bos)

    def start(
        self,
        prompt: list[int],
        max_tokens: int | None,
        options: Options,
        form: ReplyForm | None = None,
        **wants: Any,
    ) -> Stream:
        """Queue a prompt from `prompt_ids` or `chat_prompt`. `wants` are keywords of `Request`."""
        room = self.config.context - len(prompt)
        if max_tokens is not None:
            _check_count("max_tokens", max_tokens, 0, None)
            room = min(room, int(max_tokens))
        tokenizer = self.tokenizer if options.stop or has_tokenizer(self.checkpoint) else None
        ends = tokenizer.stops if tokenizer else ()
        think = tokenizer.inner.token_to_id("<think>") if tokenizer else None
        request = Request(prompt, room, options, self.config.vocabulary, ends, reasoning_token=think, **wants)
        return Stream(self.engine, request, ReplyReader(tokenizer, options.stop, form))

    def prompt_ids(self, prompt: Prompt, spare: int = 1) -> list[int]:
        """The tokens of a prompt, which must leave `spare` positions of the context free."""
        context = self.config.context
        if isinstance(prompt, str):
            self.check_length(prompt)
        ids = self._ids(self.tokenize(prompt) if isinstance(prompt, str) else prompt)
        if not ids:
            raise ArgumentError("The prompt is empty, but the model needs at least one token to start from.")
        if len(ids) + spare > context:
            raise ContextError(
                f"The prompt has {len(ids)} tokens, but the context holds {context}"
                f"{', reply included' if spare else ''}. Shorten it."
            )
        return ids

    def check_length(self, text: str) -> None:
        """Refuse what is far too long piece by piece, since tokenizing takes 200 bytes for each token."""
        context, tokens = self.config.context, 0
        refusal = "The prompt has over {}, but the context holds {} tokens. Shorten it."
        if len(text) > self.max_characters:
            raise ContextError(refusal.format(f"{self.max_characters} characters", context))
        for end in range(PIECE_CHARACTERS, len(text), PIECE_CHARACTERS):
            tokens += len(self.tokenize(text[end - PIECE_CHARACTERS : end]))
            if tokens > 2 * context:  # the cuts add a few
                raise ContextError(refusal.format(f"{2 * context} tokens", context))

    def _ids(self, tokens: Any) -> list[int]:
        ids = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        if not isinstance(ids, list | tuple | range) or not all(
            isinstance(each, int | np.integer) for each in ids
        ):
            raise DTypeError(f"Expected text or a flat list of token ids, but got {tokens!r:.60}.")
        for token in (min(ids, default=0), max(ids, default=0)):
            _check_count("A token id", token, 0, self.config.vocabulary - 1)
        return [int(token) for token in ids]


def _check_count(name: str, value: Any, least: int, most: int | None) -> None:
    if not isinstance(value, int | np.integer) or value < least or (most is not None and value > most):
        rule = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ArgumentError(f"{name} is {value!r}, but must be a whole number {rule}.")


def _check_memory(checkpoint: Checkpoint, plan: Plan, backend: Backend) -> None:
    needed = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    needed += PAGE_TOKENS * plan.cache_bytes_per_token + plan.state_bytes
    if needed > (free := backend.free_memory()):
        raise DeviceError(
            f"{checkpoint.name} needs {needed / 1e9:.2f} GB, but {backend.name} has "
            f"{free / 1e9:.2f} GB free. Choose a smaller model or another device."
        )
