"""Which tensors a decoder has, and the check that a checkpoint holds those and no others."""

from collections.abc import Iterator

from tritwise.checkpoints.checkpoint import Checkpoint, Config
from tritwise.errors import ModelError
from tritwise.plan import CONVOLUTION_TAPS

Shape = tuple[int, ...]

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"  # left out when it is tied to the embedding
ROPE_DIVISORS = "rope_freqs.weight"
_SUFFIXES = {"ssm_a": "", "ssm_dt": ".bias"}  # of a layer's tensors; the others end in .weight


def required_tensors(config: Config) -> Iterator[tuple[str, Shape]]:
    yield EMBEDDING, (config.vocabulary, config.width)
    yield "output_norm.weight", (config.width,)
    for index in range(config.layers):
        layer = _layer_tensors(config, config.is_recurrent(index))
        yield from ((f"blk.{index}.{name}{_SUFFIXES.get(name, '.weight')}", layer[name]) for name in layer)


def ffn_norm(config: Config) -> str:
    return "post_attention_norm" if config.family == "qwen35" else "ffn_norm"


def _layer_tensors(config: Config, recurrent: bool) -> dict[str, Shape]:
    width, ffn_width = config.width, config.ffn_width
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    attention: dict[str, Shape] = {
        "attn_q": (2 * queries if config.family == "qwen35" else queries, width),  # each head, then its gate
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
    }
    layer: dict[str, Shape] = {
        "attn_norm": (width,),
        **(_delta_tensors(config) if recurrent else attention),
        ffn_norm(config): (width,),
        "ffn_gate": (ffn_width, width),
        "ffn_up": (ffn_width, width),
        "ffn_down": (width, ffn_width),
    }
    if config.family in ("qwen3", "qwen35") and not recurrent:
        layer |= {"attn_q_norm": (config.head_dim,), "attn_k_norm": (config.head_dim,)}
    if config.family == "bitnet":
        layer |= {"attn_sub_norm": (queries,), "ffn_sub_norm": (ffn_width,)}
    return layer


def _delta_tensors(config: Config) -> dict[str, Shape]:
    assert config.recurrence
    heads, head_dim = config.recurrence.value_heads, config.recurrence.head_dim
    channels = (2 * config.recurrence.key_heads + heads) * head_dim
    return {
        "attn_qkv": (channels, config.width),
        "attn_gate": (heads * head_dim, config.width),
        "ssm_alpha": (heads, config.width),
        "ssm_beta": (heads, config.width),
        "ssm_conv1d": (channels, CONVOLUTION_TAPS),
        "ssm_a": (heads,),
        "ssm_dt": (heads,),
        "ssm_norm": (head_dim,),
        "ssm_out": (config.width, heads * head_dim),
    }


def optional_tensors(config: Config) -> dict[str, Shape]:
    return {HEAD: (config.vocabulary, config.width), ROPE_DIVISORS: (config.rope_dims // 2,)}


def check_tensors(checkpoint: Checkpoint) -> None:
    """A tensor that the forward pass left out would give fluent nonsense, so it is refused."""
    family, file = checkpoint.config.family, checkpoint.name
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
