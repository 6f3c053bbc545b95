import pytest

from tests.support.models import random_model


@pytest.fixture(scope="session")
def llama():
    return random_model("llama")


@pytest.fixture(scope="session")
def qwen():
    return random_model("qwen3", "ternary")


@pytest.fixture(scope="session")
def bitnet():
    return random_model("bitnet", "bitnet")
