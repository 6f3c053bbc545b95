import os

import pytest

from tritwise.backends import get_backend
from tritwise.errors import DeviceError


def backend_or_skip(name):
    """CI installs a software GPU, so there WebGPU may not be missing."""
    try:
        return get_backend(name)
    except DeviceError as error:
        if name == "webgpu" and os.environ.get("CI"):
            raise
        pytest.skip(str(error))
