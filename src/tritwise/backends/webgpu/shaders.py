"""Turns a shader template and its operands into a dispatch, compiling each variant once."""

import struct
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jinja2
import numpy as np
import wgpu

from tritwise.backends.strides import collapse
from tritwise.backends.webgpu import native
from tritwise.backends.webgpu.array import WebGpuArray, contiguous_strides
from tritwise.backends.webgpu.gpu import Buffer, Gpu, Usage, round_up
from tritwise.backends.webgpu.native import Dispatch
from tritwise.errors import DeviceError

Operands = Mapping[str, WebGpuArray | Buffer | None]

MAX_RANK = 3  # leading axes that a shader can step through
BINDING_ALIGNMENT = 256

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__.rpartition(".")[0], "wgsl"),
    undefined=jinja2.StrictUndefined,
    line_statement_prefix="#",
    trim_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)


class Form(NamedTuple):
    """What `view.wgsl` needs to know of an array at compile time."""

    dtype: str
    aligned: bool
    rank: int


class Field(NamedTuple):
    """A member of a shader's `params`."""

    name: str
    type: str
    values: tuple[int | float, ...]


def leading_axes(array: WebGpuArray) -> list[tuple[int, ...]]:
    return collapse(array.shape[:-1], array.strides[:-1])


def window(array: WebGpuArray) -> tuple[int, int]:
    """The offset and size of the binding that holds a view."""
    start, end = array.extent()
    start -= start % BINDING_ALIGNMENT
    return start, round_up(end, 16) - start


class Shaders:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._pipeline = cache(self._compile)
        self._layout = cache(self._lay_out)
        self._uniform = lru_cache(4096)(self._upload_uniform)
        self.scratch_buffers: dict[str, Buffer] = {}
        self._bakes = False

    def baking(self, bakes: bool) -> "Shaders":
        """The same shaders, but with parameters compiled in, or not.

        That spares each dispatch a cache miss before its first load, and compiles a shader for each shape.
        """
        sibling = copy(self)
        sibling._bakes = bakes
        return sibling

    def scratch(self, name: str, nbytes: int) -> Buffer:
        """A buffer for passing data between the dispatches of one kernel. All kernels share it."""
        buffer = self.scratch_buffers.get(name)
        if buffer is None or buffer.size < nbytes:
            roomy = min(1 << (nbytes - 1).bit_length(), self.gpu.binding_limit)
            buffer = self.scratch_buffers[name] = self.gpu.allocate(max(nbytes, roomy))
        return buffer

    def scratch_like(self, name: str, array: WebGpuArray) -> WebGpuArray:
        strides = contiguous_strides(array.shape, array.dtype.itemsize)
        return replace(array, buffer=self.scratch(name, array.nbytes), offset=0, strides=strides)

    def dispatch(
        self,
        template: str,
        groups: int,
        reads: Operands,
        writes: Operands,
        params: Mapping[str, int | float],
        **constants: Any,
    ) -> Dispatch:
        """`params` may change freely; each new set of `constants` or array forms compiles a shader.

        An array operand gets the functions of `view.wgsl`, and a buffer is the template's to declare.
        """
        operands = {name: each for name, each in {**reads, **writes}.items() if each is not None}
        fields = [Field(name, "f32" if isinstance(v, float) else "u32", (v,)) for name, v in params.items()]
        views, windows = [], []
        for name, operand in operands.items():
            if isinstance(operand, WebGpuArray):
                by_element = name in writes and bool(constants.get("gate"))  # a gate makes pairs, not quads
                form, own = _describe(name, operand, by_element)
                views.append((name, form))
                fields += own
            windows.append(self._window(operand))
        fields.append(Field("groups", "u32", (groups,)))
        fields.sort(key=lambda field: -len(field.values))  # so that none needs padding

        layout = "".join(_PACKING[field.type] for field in fields)
        uniform = self._uniform(struct.pack(layout, *(value for field in fields for value in field.values)))
        interface = {
            "bindings": tuple(operands),
            "written": tuple(name for name in operands if name in writes),
            "views": tuple(views),
            "fields": tuple(fields) if self._bakes else tuple((name, kind, ()) for name, kind, _ in fields),
        }
        height = -(-groups // self.gpu.grid_limit)
        windows.insert(0, (uniform, 0, uniform.size))
        with self.gpu.calling():
            pipeline, group_layout = self._pipeline(template, **interface, **constants)
            blank = Dispatch(pipeline, None, -(-groups // height), height, group_layout, windows)
            return native.bound(self.gpu.device, blank)

    def source(self, template: str, **constants: Any) -> str:
        unroll = 2 if self.gpu.adapter.software else 8  # a software driver spends its time compiling
        defaults = {"subgroups": self.gpu.subgroups, "unroll": unroll}
        return _templates.get_template(f"{template}.wgsl").render(defaults | constants)

    def _window(self, operand: WebGpuArray | Buffer) -> tuple[Buffer, int, int]:
        if isinstance(operand, WebGpuArray):
            buffer, (offset, size) = operand.buffer, window(operand)
        else:
            buffer, offset, size = operand, 0, operand.size
        if size > self.gpu.binding_limit:
            raise DeviceError(
                f"An operand of {size:,} bytes cannot be split to fit the {self.gpu.binding_limit:,} "
                f"that {self.gpu.adapter} can bind at once. Use another device."
            )
        return buffer, offset, size

    def _compile(self, template: str, **constants: Any) -> tuple[Any, Any]:
        device = self.gpu.device
        group_layout, layout = self._layout(tuple(n in constants["written"] for n in constants["bindings"]))
        code = self.source(template, **constants)
        module = native.shader_module(device, template, code, not self.gpu.adapter.guards_buffers)
        return device.create_compute_pipeline(layout=layout, compute={"module": module}), group_layout

    def _lay_out(self, writable: tuple[bool, ...]) -> tuple[Any, Any]:
        kinds = ["uniform", *("storage" if each else "read-only-storage" for each in writable)]
        entries = [
            {"binding": i, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for i, kind in enumerate(kinds)
        ]
        group_layout = self.gpu.device.create_bind_group_layout(entries=entries)
        return group_layout, self.gpu.device.create_pipeline_layout(bind_group_layouts=[group_layout])

    def _upload_uniform(self, data: bytes) -> Buffer:
        buffer = self.gpu.allocate(len(data), Usage.UNIFORM | Usage.COPY_DST)
        self.gpu.write(buffer, np.frombuffer(data, np.uint8))
        return buffer


_PACKING = {"u32": "I", "i32": "i", "f32": "f", "vec4<u32>": "4I", "vec4<i32>": "4i"}


def _describe(name: str, array: WebGpuArray, by_element: bool) -> tuple[Form, list[Field]]:
    """A view's form, and its start, lengths and steps in elements, or in quads if it is aligned."""
    axes, itemsize, columns = leading_axes(array), array.dtype.itemsize, array.shape[-1]
    last = columns, array.strides[-1] * (columns > 1)
    lengths, steps = zip(*[(1, 0)] * (MAX_RANK - len(axes)), *axes, last, strict=True)
    start = array.offset - window(array)[0]
    whole_quads = not any(size % (4 * itemsize) for size in (start, *steps[:-1], columns * itemsize))
    aligned = whole_quads and steps[-1] == itemsize and not by_element
    unit = 4 * itemsize if aligned else itemsize
    return Form(array.dtype.name, aligned, len(axes)), [
        Field(f"{name}_start", "i32", (start // unit,)),
        Field(f"{name}_lengths", "vec4<u32>", lengths),
        Field(f"{name}_steps", "vec4<i32>", tuple(step // unit for step in steps)),
    ]
