"""Replace the linear layers of a model. Either every chosen layer is replaced, or none is."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
from torch import nn

from tritwise.errors import ArgumentError, DTypeError
from tritwise.matrix import PackedMatrix
from tritwise.nn.bit_linear import BitLinear, GroupSize
from tritwise.nn.contents import Contents, host_values, is_their_bitlinear, low_bit_contents
from tritwise.nn.head import Head
from tritwise.nn.packed_linear import PackedLinear
from tritwise.plan import Rule
from tritwise.quantizer import quantize_matrix

Patterns = str | Iterable[str]

# Their fused paths read their children's weights, and never call the children.
BYPASSING = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
HOOKS = re.compile(r"_(forward|backward)_(pre_)?hooks.*|_is_full_backward_hook")  # where a module keeps them


def pack_model[Model: nn.Module](
    model: Model,
    *,
    round_to: Literal["ternary", "binary"] | None = None,
    group_size: GroupSize = 128,
    activations: Rule | None = None,
    skip: Patterns = (),
) -> Model:
    """Put a `PackedLinear` in place of each layer with ternary or 1-bit weights, and return the model.

    Those are `BitLinear`, transformers' BitNet layers, and any `nn.Linear` whose weights have that form.
    Other layers stay, unless `round_to` asks for `tritwise.quantize` on all but the output head. Each
    layer keeps its way of rounding inputs, unless `activations` names one. `skip` holds names or
    patterns of layers to leave, such as "*.down_proj". A lone layer is not changed: use the result.
    An output head that stays in floats keeps its weights, and decodes on our dense CPU kernel.
    """

    def packed(layer: Any, ordinary: bool) -> nn.Module | None:
        considered.add(layer)
        if isinstance(layer, PackedLinear) or (type(layer) is nn.Linear and layer in tied):
            return None
        contents = low_bit_contents(layer)
        if contents is None and round_to is not None and ordinary:
            contents = Contents(
                quantize_matrix(host_values(layer.weight), round_to, group_size), "float", layer.bias
            )
        if contents is None:
            return None
        matrix, bias = PackedMatrix(contents.matrix, layer.weight.device), contents.bias
        dtype = (layer.weight if layer.weight.is_floating_point() else layer.weight_scale).dtype
        new = PackedLinear.from_matrix(matrix, bias, activations or contents.activations, dtype)
        new.norm = contents.norm
        return new

    tied = _tied_to_embeddings(model)
    considered: set[nn.Module] = set()
    model = _swap(model, packed, skip)
    head = _head(model)
    if type(head) is nn.Linear and head in considered and PackedLinear in map(type, model.modules()):
        head.__class__ = Head
    return model


def use_bitlinear[Model: nn.Module](model: Model, *, skip: Patterns = (), **options: Any) -> Model:
    """Put a `BitLinear(**options)` in place of each `nn.Linear` but the output head, and return the model.

    The new layers hold the same parameters, so optimisers and saved weights stay valid. transformers' own
    training layers are replaced too, and given any options, so is a `BitLinear`.
    """

    def trainable(layer: Any, ordinary: bool) -> nn.Module | None:
        if not (ordinary or (options and type(layer) is BitLinear) or is_their_bitlinear(layer)):
            return None
        new = BitLinear(layer.in_features, layer.out_features, device="meta", **options)
        new.weight, new.bias = layer.weight, layer.bias
        return new

    model = _swap(model, trainable, skip)
    if not any(isinstance(module, BitLinear) for module in model.modules()):
        raise ArgumentError(
            f"{type(model).__name__} has no nn.Linear to replace. Its layers are of another class, packed, "
            "or skipped, and would not be trained as ternary."
        )
    return model


def _tied_to_embeddings(model: nn.Module) -> set[nn.Module]:
    """Packing such a layer would untie it."""
    modules = list(_checked(model).modules())
    tables = {id(module.weight) for module in modules if isinstance(module, nn.Embedding)}
    return {module for module in modules if type(module) is nn.Linear and id(module.weight) in tables}


def _head(model: nn.Module) -> nn.Module | None:
    return getattr(model, "get_output_embeddings", lambda: None)()


def _checked[Model: nn.Module](model: Model) -> Model:
    if not isinstance(model, torch.nn.Module):
        raise DTypeError(f"The model is a {type(model).__name__}, but must be a torch.nn.Module.")
    return model


def _swap(model: Any, replacement: Callable[[nn.Module, bool], nn.Module | None], skip: Patterns) -> Any:
    """`replacement` also learns whether the layer is a plain `nn.Linear`, and no head or adapter."""
    names: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in _checked(model).named_modules(remove_duplicate=False):
        names[module].append(name)
    skipped = {child for module in names if isinstance(module, BYPASSING) for child in module.modules()}
    skipped -= {module for module in skipped if isinstance(module, BitLinear)}
    for pattern in [skip] if isinstance(skip, str) else skip:
        found = [module for module, each in names.items() if any(_matches(name, pattern) for name in each)]
        if not found:
            raise ArgumentError(f"skip has {pattern!r}, which matches nothing in model.named_modules().")
        skipped.update(child for module in found for child in module.modules())

    head = _head(model)
    swaps = {}
    for module, each in names.items():
        ordinary = type(module) is nn.Linear and module is not head and "lora_" not in each[0]
        if module not in skipped and (new := replacement(module, ordinary)) is not None:
            if "weight" not in vars(module):  # or a hook makes it, as in pruning, and that job is over
                vars(new).update(
                    {name: value for name, value in vars(module).items() if HOOKS.fullmatch(name)}
                )
            swaps[module] = new.train(module.training)
    if model in swaps:
        return swaps[model]
    for module, new in swaps.items():
        for name in names[module]:
            model.set_submodule(name, new)
    return model


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
