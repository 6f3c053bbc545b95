"""Which matrices were stored with a Hadamard rotation: a GGUF's `prism.hadamard.*`, or an MLX manifest."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tritwise.checkpoints.problems import Problem, brief
from tritwise.checkpoints.settings import Settings
from tritwise.checkpoints.stored import Stored
from tritwise.plan import ROTATION_BLOCKS, Rotation

PREFIX = "prism.hadamard."
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
MLX_TYPE = "prism_hadamard_qwen35"
MLX_NAMESPACES = {1: "mlx-lm-text", 2: "mlx-vlm-qwen3_5"}  # by schema


class Rotations:
    """Collects rotations by tensor name. Equal ones become one object, which is how the decoder compares."""

    def __init__(self) -> None:
        self.by_name: dict[str, Rotation] = {}
        self._distinct: dict[tuple[int, bytes], Rotation] = {}

    def add(self, name: str, shape: tuple[int, ...], block: int, signs: np.ndarray) -> None:
        if len(shape) != 2 or shape[1] % block or signs.shape != shape[1:]:
            raise Problem(
                f"{brief(name)} has shape {brief(shape)}, which a Hadamard rotation with {signs.size} signs "
                f"and blocks of {block} does not fit"
            )
        if not (np.abs(signs) == 1).all():
            raise Problem(f"the Hadamard signs of {brief(name)} are not all 1 or -1, so it is damaged")
        signs = signs.astype(np.float32)
        self.by_name[name] = self._distinct.setdefault((block, signs.tobytes()), Rotation(signs, block))


def gguf_rotations(
    metadata: Mapping[str, Any], tensors: Mapping[str, Stored], left_out: Callable[[str], bool]
) -> tuple[dict[str, Rotation], bool]:
    """The rotations, and whether DeltaNet's output projections take their heads in grouped order."""
    keys = Settings({k.removeprefix(PREFIX): v for k, v in metadata.items() if k.startswith(PREFIX)}, PREFIX)
    if not keys.values:
        return {}, False
    tied = keys.required("version", 1, 2) == 2
    keys.required("transform", "normalized-sylvester-walsh-hadamard")
    keys.required("axis", "input-last-dimension")
    block = int(keys.required("block_size", *ROTATION_BLOCKS))
    signs = (
        _explicit_signs(keys) if keys.required("sign_mode", "explicit", "identity") == "explicit" else None
    )
    keys.get("weight_names")
    inputs, lookups = keys.names("weight_names"), keys.names("inverse_weight_names")
    if EMBEDDING in inputs or set(lookups) - {EMBEDDING}:
        raise Problem(f"{PREFIX}inverse_weight_names may list only {EMBEDDING}, and weight_names may not")
    if keys.one_of("tied_output", False, True) != tied or tied != (bool(lookups) and HEAD not in tensors):
        raise Problem(
            f"{PREFIX}version 2 and {PREFIX}tied_output must be set if, and only if, "
            f"{EMBEDDING} is rotated and there is no {HEAD}"
        )
    grouped = bool(keys.one_of("gdn_v_grouped", False, True))
    keys.refuse_others("sign_widths", "sign_values")

    rotations = Rotations()
    for name in dict.fromkeys([*inputs, *lookups]):
        if left_out(name) or (tied and name == HEAD):
            continue
        if name not in tensors:
            raise Problem(f"{PREFIX}weight_names lists {brief(name)}, which is not one of its tensors")
        width = tensors[name].shape[-1]
        if signs is not None and width not in signs:
            raise keys.wrong("sign_widths", f"{brief(name)} needs {width} signs")
        rotations.add(name, tensors[name].shape, block, np.ones(width) if signs is None else signs[width])
    return rotations.by_name, grouped


def _explicit_signs(keys: Settings) -> dict[int, np.ndarray]:
    """By their number."""
    widths, values = keys.integers("sign_widths").tolist(), keys.integers("sign_values")
    if sum(widths) != len(values) or min(widths, default=0) <= 0 or len(set(widths)) < len(widths):
        raise keys.wrong(
            "sign_widths", f"must be distinct lengths that add up to the {len(values)} sign_values"
        )
    return dict(zip(widths, np.split(values, np.cumsum(widths[:-1], dtype=int)), strict=True))


def mlx_blocks(keys: Settings) -> dict[str, int]:
    """The block size of each rotated module of an MLX pack."""
    keys.required("tensor_namespace", MLX_NAMESPACES[keys.one_of("schema_version", 2, 1)])
    keys.one_of("gdn_activation_layout", "grouped")
    records = keys.get("modules")
    if not isinstance(records, list) or not records or not all(isinstance(each, dict) for each in records):
        raise keys.wrong("modules", "must list the packed modules")
    blocks: dict[str, int] = {}
    for index, record in enumerate(records):
        module = Settings(record, f"modules[{index}].")
        path = module.get("path")
        if not isinstance(path, str) or path in blocks:
            raise module.wrong("path", "must name a module, once")
        blocks[path] = int(module.required("block", 0, *ROTATION_BLOCKS))
        module.one_of("embedding", path.endswith("embed_tokens"))
        module.refuse_others("dtype")
    return {path: block for path, block in blocks.items() if block}
