"""The tensors of one module in a transformers or MLX folder, as the one tensor that they stand for."""

import numpy as np

from tritwise import formats
from tritwise.checkpoints.checkpoint import Tensor
from tritwise.checkpoints.hf_config import Description
from tritwise.checkpoints.problems import Problem, blaming, brief
from tritwise.checkpoints.stored import FLOATS, Stored, low_bit_sample, plain, scaled
from tritwise.coded import CodedMatrix
from tritwise.formats import layers
from tritwise.plan import Rule
from tritwise.quantizer import round_as_trained

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
MASTER = "master weights"
Parts = dict[str, Stored]


def take_tensor(module: str, parts: Parts, description: Description) -> tuple[Tensor, Rule | None]:
    """Also the activation rule, if the module is one of our own layers. Removes from `parts` what it uses."""
    weight = parts.pop("weight")
    if len(weight.shape) != 2:
        return plain(weight), None
    if layers.ROUNDING in parts:
        with blaming(weight.file.path, weight.name):
            numbers = parts.pop(layers.ROUNDING).integers()
            bits, group, half, rule = layers.load_rounding(numbers, weight.shape[1])
        return _master(weight, bits, group, half), rule
    if layers.CODING in parts and weight.format == "u8":
        return _packed_linear(module, weight, parts)
    if weight.format == "u32":
        scales, biases = (take_part(module, parts, part) for part in ("scales", "biases"))
        layout = description.mlx_layout(weight.name.removesuffix(".weight"))
        return _mlx(weight, scales, biases, *layout), None
    return _bitnet(module, weight, parts, description) or plain(weight), None


def take_part(module: str, parts: Parts, part: str) -> Stored:
    if part not in parts:
        raise Problem(f"it lacks the tensor {module}.{part}, without which packed weights mean nothing")
    return parts.pop(part)


def _bitnet(module: str, weight: Stored, parts: Parts, description: Description) -> Tensor | None:
    if (bitnet := description.bitnet) is None:
        return None
    if weight.format == "u8" or "weight_scale" in parts:
        source = take_part(module, parts, "weight_scale")
        with np.errstate(divide="ignore", over="ignore"):
            scale = 1 / source.scalar() if bitnet.scale_divides else source.scalar()
        if not np.isfinite(scale):
            raise Problem(f"{brief(source.name)} is {source.scalar()}, but weights are divided by it")
        return _packed(weight, scale) if weight.format == "u8" else scaled(plain(weight), scale, source)
    converted = module != EMBEDDING and bitnet.converts(module) and (bitnet.online or module != HEAD)
    if converted and weight.format in FLOATS and (bitnet.online or low_bit_sample(weight) is None):
        return _master(weight)
    return None


def _master(weight: Stored, bits: int = 2, group: int = 0, half: bool = False) -> Tensor:
    rows, columns = weight.shape
    nbytes = rows * (columns * bits // 8 + 4 * (columns // (group or columns)))
    label = f"{weight.format} ({MASTER})"
    return weight.tensor(
        weight.shape, label, nbytes, lambda: round_as_trained(weight.floats(), bits, group, half)
    )


def _packed_linear(module: str, weight: Stored, parts: Parts) -> tuple[Tensor, Rule]:
    numbers = parts.pop(layers.CODING).integers()
    with blaming(weight.file.path, weight.name):
        columns, bits, *_, rule = layers.load_coding(numbers)
    floats = {"scales": take_part(module, parts, "scales")}
    floats |= {name: parts.pop(name) for name in layers.OPTIONAL if name in parts}
    if floats["scales"].format not in ("f16", "f32"):
        raise Problem(f"{module}.scales is {floats['scales'].format}, but must be f16 or f32")
    shape = weight.shape[0], columns

    def read() -> CodedMatrix:
        state = {name: each.floats() for name, each in floats.items()}
        state |= {"weight": weight.data().reshape(weight.shape), layers.CODING: numbers}
        return layers.load_packed(state, shape)[0]

    nbytes = weight.nbytes + sum(each.nbytes for each in floats.values())
    return weight.tensor(shape, f"PackedLinear ({bits}-bit)", nbytes, read), rule


def _packed(weight: Stored, scale: np.float32) -> Tensor:
    shape = 4 * weight.shape[0], weight.shape[1]
    return weight.tensor(
        shape, "hf_bitnet", weight.nbytes, lambda: formats.decode(weight.data(), "hf_bitnet", shape, scale)
    )


def _mlx(weight: Stored, scales: Stored, biases: Stored, bits: int, group_size: int) -> Tensor:
    rows, columns = shape = weight.shape[0], weight.shape[1] * 32 // bits
    if columns % group_size or {scales.shape, biases.shape} != {(rows, columns // group_size)}:
        raise Problem(
            f"{brief(weight.name)} has shape {weight.shape} and scales of shape {brief(scales.shape)}, "
            f"which does not fit the config's {bits} bits in groups of {group_size}"
        )
    nbytes = weight.nbytes + scales.nbytes * (1 if bits <= 2 else 2)
    return weight.tensor(
        shape,
        f"mlx ({bits}-bit)",
        nbytes,
        lambda: formats.decode(weight.data(), "mlx", shape, scales.floats(), biases.floats(), bits),
    )
