import pytest
import torch


@pytest.fixture
def on(device):
    """Each device that PyTorch shares with us, with a fixed seed."""
    if device not in ("cpu", "cuda"):
        pytest.skip("PyTorch has no such device")
    torch.manual_seed(0)
    return device


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()
