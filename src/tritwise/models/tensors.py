"""Which tensors a decoder has, and the check that a checkpoint holds those and no others."""

from collections.abc import Iterator

from tritwise.checkpoints.checkpoint import Checkpoint, Config
from tritwise.errors import ModelError

Shape = tuple[int, ...]

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"  # left out when it is tied to the embedding
ROPE_DIVISORS = "rope_freqs.weight"


def required_tensors(config: Config) -> Iterator[tuple[str, Shape]]:
    width, ffn_width = config.width, config.ffn_width
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    layer: dict[str, Shape] = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_norm": (width,),
        "ffn_gate": (ffn_width, width),
        "ffn_up": (ffn_width, width),
        "ffn_down": (width, ffn_width),
    }
    if config.family == "qwen3":
        layer |= {"attn_q_norm": (config.head_dim,), "attn_k_norm": (config.head_dim,)}
    if config.family == "bitnet":
        layer |= {"attn_sub_norm": (queries,), "ffn_sub_norm": (ffn_width,)}
    yield EMBEDDING, (config.vocabulary, width)
    yield "output_norm.weight", (width,)
    for index in range(config.layers):
        yield from ((f"blk.{index}.{name}.weight", shape) for name, shape in layer.items())


def optional_tensors(config: Config) -> dict[str, Shape]:
    return {HEAD: (config.vocabulary, config.width), ROPE_DIVISORS: (config.rope_dims // 2,)}


def check_tensors(checkpoint: Checkpoint) -> None:
    """A tensor that the forward pass left out would give fluent nonsense, so it is refused."""
    family, file = checkpoint.config.family, checkpoint.path.name
    shapes = optional_tensors(checkpoint.config)
    for name, shape in required_tensors(checkpoint.config):
        if name not in checkpoint.tensors:
            raise ModelError(f"{file} lacks the tensor {name}, which a {family} model needs.")
        shapes[name] = shape
    for name, tensor in checkpoint.tensors.items():
        if name not in shapes:
            raise ModelError(
                f"{file} has the tensor {name!r}, which tritwise's {family} model does not use. "
                "Running without it would give wrong output."
            )
        if tuple(tensor.shape) != shapes[name]:
            raise ModelError(
                f"{name} in {file} has shape {tuple(tensor.shape)}, but the config implies {shapes[name]}."
            )
