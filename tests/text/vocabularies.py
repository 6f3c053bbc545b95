"""Tokenizers for the tests of text handling."""

from functools import cache

from tokenizers.pre_tokenizers import ByteLevel

from tests.runtime.published import llama_cpp_file, smollm_folder
from tritwise.checkpoints.gguf_header import read_header
from tritwise.text.folder import tokenizer_from_folder
from tritwise.text.gguf import CONTROL, NORMAL, USER_DEFINED, tokenizer_from_gguf

CONTROLS = ["<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant{{ '\\n' }}"
)


def byte_metadata(template=CHATML, **keys):
    """A token for each byte, and Qwen3's special ones."""
    described = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": sorted(ByteLevel.alphabet()) + CONTROLS + TAGS,
        "token_type": [NORMAL] * 256 + [CONTROL] * len(CONTROLS) + [USER_DEFINED] * len(TAGS),
        "merges": [],
        **keys,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in described.items() if value is not None}
    return metadata | {"tokenizer.chat_template": template}


def byte_tokenizer(template=CHATML, **keys):
    return tokenizer_from_gguf(byte_metadata(template, **keys))


def real_metadata(name):
    return read_header(llama_cpp_file(f"ggml-vocab-{name}.gguf")).metadata


@cache
def real_tokenizer(name):
    return (
        tokenizer_from_folder(smollm_folder())
        if name == "smollm"
        else tokenizer_from_gguf(real_metadata(name))
    )
