import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.devices import backend_or_skip
from tests.support.slow import is_slow

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")

# A shell's background jobs ignore Ctrl-C, and would hand that down to the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

DEVICES = os.environ.get("TRITWISE_TEST_DEVICES", "cpu,cuda,webgpu").split(",")


def pytest_itemcollected(item):
    if is_slow(item.nodeid):
        item.add_marker("slow")


@pytest.fixture(scope="session", params=DEVICES)
def device(request):
    """Each device that this machine has."""
    backend_or_skip(request.param)
    return request.param


@pytest.fixture(scope="session")
def test_data():
    """The folder with bytes of released models and upstream encoder vectors."""
    if "TRITWISE_TEST_DATA" not in os.environ:
        pytest.skip("TRITWISE_TEST_DATA is not set")
    return Path(os.environ["TRITWISE_TEST_DATA"])
