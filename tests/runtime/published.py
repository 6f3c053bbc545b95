"""Other people's files that the tests use."""

import os
from functools import cache
from pathlib import Path

import pytest

from tritwise.checkpoints.hub import HubName, fetch

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def smollm_folder() -> Path:
    return fetch(HubName.parse(SMOLLM)).parent


def llama_cpp_file(name: str) -> Path:
    """A file in the `models` folder of llama.cpp's source: vocabularies, their test cases, and templates."""
    if "TRITWISE_TEST_LLAMA_MODELS" not in os.environ:
        pytest.skip("TRITWISE_TEST_LLAMA_MODELS is not set")
    return Path(os.environ["TRITWISE_TEST_LLAMA_MODELS"], name)
