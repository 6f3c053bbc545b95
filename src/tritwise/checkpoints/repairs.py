"""Corrections to the metadata of released GGUF files. Each changes `metadata`, and yields what it did."""

from collections.abc import Iterator
from typing import Any

import numpy as np

BONSAI_VOCABULARY, BONSAI_CONTEXTS, BONSAI_YARN_FACTOR = 151669, (32768, 65536), 4
END_OF_TURN = "<|eot_id|>"
CONTROL = 3  # a token type
TEMPLATE = (
    "{{ bos_token }}"
    "{% for turn in messages %}{{ turn.role | capitalize }}: {{ turn.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}Assistant: {% endif %}"
)


def repair_oxibonsai(metadata: dict[str, Any]) -> Iterator[str]:
    """Its converter leaves out YaRN, which every Ternary Bonsai needs at every position."""
    vocabulary, context = metadata.get("llm.vocab_size"), metadata.get("llm.context_length")
    if (
        type(vocabulary) is not int
        or type(context) is not int
        or any(".rope.scaling." in k for k in metadata)
    ):
        return
    if vocabulary == BONSAI_VOCABULARY and context in BONSAI_CONTEXTS:
        metadata["llm.rope.scaling.type"] = "yarn"
        metadata["llm.rope.scaling.factor"] = BONSAI_YARN_FACTOR
        metadata["llm.rope.scaling.original_context_length"] = context // BONSAI_YARN_FACTOR
        yield "The file has the shape of Ternary Bonsai but lacks its YaRN settings, which are restored."


def repair_bitnet(metadata: dict[str, Any]) -> Iterator[str]:
    """For the official BitNet b1.58 2B4T file and its descendants."""

    def text(key: str) -> str:
        value = metadata.get(key)
        return value if isinstance(value, str) else ""

    if text("tokenizer.ggml.model") != "gpt2":  # 1bitLLM's models use SentencePiece
        return
    tokens = metadata.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
        tokens = []
    pre = text("tokenizer.ggml.pre")
    if not pre or (pre in ("default", "gpt-2") and END_OF_TURN in tokens):
        metadata["tokenizer.ggml.pre"] = "llama-bpe"
        yield "The pre-tokenizer was missing or wrong; Llama 3's is used."
    if "BITNETAssistant" in text("tokenizer.chat_template"):
        metadata["tokenizer.chat_template"] = TEMPLATE
        yield "The chat template was not the one that the model was trained with, and is replaced."
    if END_OF_TURN not in tokens:
        return
    if "tokenizer.ggml.eot_token_id" not in metadata:
        metadata["tokenizer.ggml.eot_token_id"] = tokens.index(END_OF_TURN)
        yield f"Turns end with {END_OF_TURN}, which the file did not say."
    types = metadata.get("tokenizer.ggml.token_type")
    if isinstance(types, np.ndarray) and len(types) == len(tokens):
        special = [
            index for index, token in enumerate(tokens) if token.startswith("<|") and token.endswith("|>")
        ]
        if (types[special] != CONTROL).any():
            types[special] = CONTROL
            yield "Special tokens were marked as ordinary text, and are now control tokens."
