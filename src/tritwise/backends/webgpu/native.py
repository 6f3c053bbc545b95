"""The few calls that go straight to wgpu-native, since wgpu-py's wrappers cost too much there.

Its wrappers take several microseconds a dispatch, wait for all submitted work rather than for one
submission, and always guard loops with a counter that keeps drivers from unrolling them.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import _api
from wgpu.backends.wgpu_native._ffi import ffi, lib

checked: Any = _api.libf  # the same functions as `lib`, raising wgpu.GPUError


class Dispatch(NamedTuple):
    pipeline: Any
    bindings: Any
    width: int
    height: int
    layout: Any = None  # of `bindings`
    windows: Sequence[tuple[Any, int, int]] = ()  # a buffer, an offset and a size for each binding


def bound(device: Any, dispatch: Dispatch) -> Dispatch:
    """With a bind group of its windows."""
    entries = ffi.new("WGPUBindGroupEntry[]", len(dispatch.windows))
    for index, (buffer, offset, size) in enumerate(dispatch.windows):
        entry = entries[index]
        entry.binding, entry.buffer, entry.offset, entry.size = index, buffer._internal, offset, size
    descriptor = ffi.new("WGPUBindGroupDescriptor *")
    descriptor.layout, descriptor.entries = dispatch.layout._internal, entries
    descriptor.entryCount = len(entries)
    handle = checked.wgpuDeviceCreateBindGroup(device._internal, descriptor)
    return dispatch._replace(bindings=_api.GPUBindGroup("", handle, device))


def shader_module(device: Any, label: str, code: str, bounds_checks: bool) -> Any:
    """A module without loop guards."""
    source = _api.new_struct_p("WGPUShaderSourceWGSL *", code=_api.to_c_string_view(code))
    source.chain.sType = lib.WGPUSType_ShaderSourceWGSL
    chain = ffi.cast("WGPUChainedStruct *", source)
    descriptor = _api.new_struct_p(
        "WGPUShaderModuleDescriptor *", nextInChain=chain, label=_api.to_c_string_view(label)
    )
    checks = 1 if bounds_checks else 0  # WGPUShaderRuntimeChecks
    handle = checked.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, checks)
    return _api.GPUShaderModule(label, handle, device)


class Loan(_api.GPUBuffer):
    """Stands for a buffer, and hands it back to `spares` when the last view of it has gone."""

    def __init__(self, buffer: Any, spares: deque) -> None:
        self.__dict__.update(vars(buffer))
        self.lent, self.spares = buffer, spares

    def __del__(self) -> None:
        self.spares.append(self.lent)


def new_encoder(device: Any) -> Any:
    return _api.GPUCommandEncoder(
        "", checked.wgpuDeviceCreateCommandEncoder(device._internal, ffi.NULL), device
    )


def encoder_of(device: Any, dispatches: Iterable[Dispatch]) -> Any:
    """An encoder that holds one compute pass. Its errors surface when it is finished."""
    encoder, null = new_encoder(device), ffi.NULL
    handle = checked.wgpuCommandEncoderBeginComputePass(encoder._internal, null)
    set_pipeline = lib.wgpuComputePassEncoderSetPipeline
    set_bindings = lib.wgpuComputePassEncoderSetBindGroup
    launch = lib.wgpuComputePassEncoderDispatchWorkgroups
    for pipeline, bindings, width, height, _, _ in dispatches:
        set_pipeline(handle, pipeline._internal)
        set_bindings(handle, 0, bindings._internal, 0, null)
        launch(handle, width, height, 1)
    checked.wgpuComputePassEncoderEnd(handle)
    lib.wgpuComputePassEncoderRelease(handle)
    return encoder


def submit(device: Any, commands: list[Any]) -> int:
    handles = [each._internal for each in commands]
    return checked.wgpuQueueSubmitForIndex(device.queue._internal, len(handles), handles)


def wait(device: Any, submission: int) -> None:
    checked.wgpuDevicePoll(device._internal, True, ffi.new("WGPUSubmissionIndex *", submission))


def read(device: Any, staging: Any, submission: int, into: np.ndarray) -> None:
    """Fill the bytes `into` from the start of a buffer that `submission` was the last to write."""
    wait(device, submission)
    status = ffi.new("int *", 0)
    request = {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": _mapped, "userdata1": status}
    checked.wgpuBufferMapAsync(staging._internal, wgpu.MapMode.READ, 0, staging.size, request)
    while not status[0]:
        wait(device, submission)
    if status[0] != lib.WGPUMapAsyncStatus_Success:
        raise wgpu.GPUError("The device is lost")
    try:
        ffi.memmove(into, lib.wgpuBufferGetMappedRange(staging._internal, 0, staging.size), into.nbytes)
    finally:
        checked.wgpuBufferUnmap(staging._internal)


@ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)")
def _mapped(status: int, _message: Any, result: Any, _unused: Any) -> None:
    ffi.cast("int *", result)[0] = status
