import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import tritwise as tw
from tritwise.backends import get_backend, webgpu
from tritwise.models.decoder import record
from tritwise.models.synthetic import TINY, random_checkpoint
from tritwise.step import Segment, Step

CONNECT = """
import tritwise as tw
from tritwise.backends import get_backend, webgpu
assert webgpu.adapters() == webgpu.hardware() == [] and "cpu" in tw.devices()
try:
    get_backend("webgpu")
except tw.DeviceError as error:
    print(error)
"""


def printed_by(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def test_an_adapter_can_be_picked_by_number():
    assert webgpu.adapters()[0][0] == "webgpu"
    assert get_backend("webgpu:0") is get_backend("webgpu")
    assert get_backend("webgpu:0:portable") is get_backend("webgpu:portable") is not get_backend("webgpu")


@pytest.mark.parametrize("name", ["webgpu:99", "webgpu:-1", "webgpu:fast", "webgpu:99:portable"])
def test_an_unknown_adapter_is_refused_with_the_choices(name, adapter):
    with pytest.raises(tw.DeviceError, match="There is no device") as caught:
        get_backend(name)
    assert adapter.name in str(caught.value)


def test_only_real_gpus_count_as_hardware(adapter, monkeypatch):
    kinds = "DiscreteGPU", "IntegratedGPU", "CPU"
    monkeypatch.setattr(webgpu, "_discover", lambda: [replace(adapter, kind=kind) for kind in kinds])
    assert webgpu.hardware() == ["webgpu", "webgpu:1"]
    assert [name for name, _ in webgpu.adapters()] == ["webgpu", "webgpu:1", "webgpu:2"]
    monkeypatch.setattr(webgpu, "_discover", lambda: [replace(adapter, kind="CPU")])
    assert "webgpu" not in tw.devices()


def test_missing_wgpu_says_what_to_install():
    assert "tritwise[webgpu]" in printed_by("import sys; sys.modules['wgpu'] = None" + CONNECT)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere wgpu has more than Vulkan")
def test_a_missing_driver_says_what_to_install(tmp_path):
    nothing = str(tmp_path / "none.json")
    assert "driver" in printed_by(CONNECT, VK_DRIVER_FILES=nothing, VK_ICD_FILENAMES=nothing)


def test_a_lost_device_is_an_error_and_not_a_crash(open_device):
    device = open_device()
    x = tw.to_device(np.ones((2, 8), np.float32), device)
    tw.rms_norm(x, out=x)
    program = get_backend(device).compile(record(random_checkpoint(TINY)))
    program.reserve(1)
    get_backend(device).gpu.device.destroy()
    uses = [
        lambda: tw.rms_norm(x, out=x),
        lambda: tw.matmul(x, x.T),
        lambda: np.asarray(x),
        lambda: program.submit(Step([Segment(0, 0, [1], [0])])),
        get_backend(device).synchronize,
    ]
    for use in uses:
        with pytest.raises(tw.DeviceError, match="was lost"):
            use()


def test_running_out_of_memory_keeps_the_cache(monkeypatch):
    import wgpu

    backend = get_backend("webgpu")
    program = backend.compile(record(random_checkpoint(TINY)))
    program.reserve(1)
    program.submit(Step([Segment(0, 0, [1], [0])]))
    second = Step([Segment(0, 1, [2], [0])], logits=True)
    before = program.submit(second)().logits

    create, allowed = backend.gpu.device.create_buffer, iter([True])

    def create_only_one(**arguments):
        if not next(allowed, False):
            raise wgpu.GPUOutOfMemoryError("Not enough memory left.")
        return create(**arguments)

    with monkeypatch.context() as patch:
        patch.setattr(backend.gpu.device, "create_buffer", create_only_one)
        with pytest.raises(tw.DeviceError, match="too little memory"):
            program.reserve(100)
    with pytest.raises(tw.DeviceError, match="shorter context"):
        program.reserve(1 << 30)
    np.testing.assert_array_equal(program.submit(second)().logits, before)


def test_an_array_beyond_the_largest_buffer_is_refused():
    with pytest.raises(tw.DeviceError, match="largest buffer"):
        tw.to_device(np.broadcast_to(np.float32(0), (1 << 20, 1 << 20)), "webgpu")
