"""Corrections to the tokenizer metadata of the official BitNet b1.58 2B4T GGUF and its descendants."""

from collections.abc import Iterator
from typing import Any

import numpy as np

END_OF_TURN = "<|eot_id|>"
CONTROL = 3  # a token type
TEMPLATE = (
    "{{ bos_token }}"
    "{% for turn in messages %}{{ turn.role | capitalize }}: {{ turn.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}Assistant: {% endif %}"
)


def repair_bitnet(metadata: dict[str, Any]) -> Iterator[str]:
    """Changes `metadata`, and yields a note on each change."""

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
