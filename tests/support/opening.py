"""What the tests of checkpoints assert."""

import numpy as np
import pytest

from tests.support.containers import gguf_arrays
from tritwise.checkpoints import open_checkpoint
from tritwise.coded import CodedMatrix
from tritwise.errors import ModelError
from tritwise.models.tensors import check_tensors


def values(tensor):
    read = tensor.read()
    return read.dequantize() if isinstance(read, CodedMatrix) else read.astype(np.float32)


def read_all(source):
    checkpoint = open_checkpoint(source)
    check_tensors(checkpoint)
    return checkpoint, {name: values(tensor) for name, tensor in checkpoint.tensors.items()}


def assert_holds(source, model, rtol=0):
    """The checkpoint has exactly the tensors of `model`."""
    (checkpoint, actual), expected = read_all(source), gguf_arrays(model)
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=rtol, atol=0, err_msg=name)
    return checkpoint


def assert_refused(source, *words):
    with pytest.raises(ModelError) as caught:
        read_all(source)
    message = str(caught.value)
    assert "\n" not in message and len(message) < 900
    for word in words:
        assert word in message
