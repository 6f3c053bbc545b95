"""A read-only stand-in for `nn.Linear.weight`, which libraries ask for its device, type or values."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tritwise.errors import ArgumentError
from tritwise.matrix import PackedMatrix
from tritwise.torch_ops.library import helpers

ALIASES = torch.ops.aten.detach.default, torch.ops.aten.alias.default


def refuse_change(*_: Any) -> NoReturn:
    raise ArgumentError(
        "The weights of a PackedLinear cannot be changed, and an adapter merged into them would not be "
        "ternary. Keep the adapter apart, or merge it into the model as it was before packing."
    )


class WeightView(Tensor):
    """Holds no floats. An operation that reads it gets them for the moment; one that writes is refused."""

    matrix: PackedMatrix

    def __new__(cls, matrix: PackedMatrix, device: torch.device, dtype: torch.dtype) -> "WeightView":
        view = Tensor._make_wrapper_subclass(cls, matrix.shape, dtype=dtype, device=device)
        view.matrix = matrix
        return view

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    data: Any = property(lambda self: self, refuse_change)
    __setitem__ = refuse_change

    def floats(self) -> Tensor:
        return helpers(self.device.type).dequantize(self.matrix.backend, self.matrix.packed, self.dtype)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if func in ALIASES:
            return cls(args[0].matrix, args[0].device, args[0].dtype)
        formals = func._schema.arguments
        given = dict(zip((formal.name for formal in formals), args, strict=False)) | (kwargs or {})
        written = [given.get(each.name) for each in formals if each.alias_info and each.alias_info.is_write]
        if any(isinstance(value, cls) for value in tree_leaves(written)):
            refuse_change()
        args, kwargs = tree_map_only(cls, cls.floats, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"WeightView({self.matrix!r}, dtype={self.dtype})"
