"""A transformers or MLX `config.json`: the model's sizes, and how its matrices are stored."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from tritwise.checkpoints import hadamard
from tritwise.checkpoints.checkpoint import Config, Recurrence, RopeScaling
from tritwise.checkpoints.problems import blaming
from tritwise.checkpoints.settings import (
    Settings,
    attention_interval,
    checked,
    read_settings,
    unknown_setting,
    yarn_magnitude,
)
from tritwise.plan import CONVOLUTION_TAPS

CLASSES = ("llamaforcausallm", "qwen3forcausallm", "bitnetforcausallm")
HYBRID_TYPES = ("qwen3_5", "qwen3_5_text", hadamard.MLX_TYPE)
MUST_BE_OFF = ("attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved", "rope_traditional")
MLX_WIDTHS = (2, 1, 4, 8)


@dataclass(frozen=True)
class BitNetStorage:
    """Projections are ternary, and their inputs are rounded per token."""

    scale_divides: bool = True
    online: bool = False  # floats are master weights even if they look ternary
    float_modules: tuple[str, ...] = ("lm_head",)

    def converts(self, module: str) -> bool:
        parents = tuple(name.removesuffix(".") + "." for name in self.float_modules)
        return not (module.startswith(parents) or module.endswith(self.float_modules))


@dataclass(frozen=True)
class Description:
    config: Config
    untied: bool  # the config says that there is a head apart from the embedding
    bitnet: BitNetStorage | None
    mlx: Settings
    rotation_blocks: dict[str, int] = field(default_factory=dict)  # by module

    def mlx_layout(self, module: str) -> tuple[int, int]:
        """Bits and group size."""
        own = self.mlx.section(module) if isinstance(self.mlx.values.get(module), dict) else self.mlx
        own.one_of("mode", "affine")
        own.one_of("bits", *MLX_WIDTHS)
        return own.size("bits"), own.size("group_size")


def describe(path: Path, master_weights: bool = False) -> Description:
    """`master_weights` says what the config of a BitNet's training checkpoint may not."""
    keys = read_settings(path)
    with blaming(path):
        family = keys.required("model_type", "llama", "qwen3", "bitnet", *HYBRID_TYPES)
        if family != hadamard.MLX_TYPE:
            for key in filter(re.compile("hadamard", re.IGNORECASE).search, keys.values):
                raise unknown_setting(key)
        if family in HYBRID_TYPES:
            return _describe_hybrid(keys, family)
        classes = keys.names("architectures")
        if any(name.lower() not in CLASSES for name in classes):
            raise keys.wrong("architectures", "tritwise runs only Llama, Qwen3 and BitNet language models")
        for key in MUST_BE_OFF:
            keys.one_of(key, False)
        keys.one_of("is_causal", True)
        keys.one_of("partial_rotary_factor", 1)
        if set(keys.names("layer_types")) - {"full_attention"}:
            raise keys.wrong("layer_types", "tritwise supports only full_attention")

        first_bitnet = family == "llama" and any(name.lower() == "bitnetforcausallm" for name in classes)
        if first_bitnet:  # 1bitLLM's models, which predate transformers' support
            keys.one_of("weight_bits", 1)
            keys.one_of("input_bits", 8)
        quantization = keys.section("quantization_config")
        bitnet = _bitnet_storage(quantization) if "quant_method" in quantization else None
        if bitnet is None and (
            first_bitnet or master_weights or keys.one_of("is_bitnet_config", False, True)
        ):
            bitnet = BitNetStorage()
        config = _config(keys, family, "bitnet" if first_bitnet else family, bitnet is not None)
        mlx = keys.section("quantization") if "quantization" in keys else quantization
        return Description(config, not keys.one_of("tie_word_embeddings", True, False), bitnet, mlx)


def _describe_hybrid(outer: Settings, model_type: str) -> Description:
    """Of a model that also sees, only the part for text."""
    if any(not name.endswith(("CausalLM", "ConditionalGeneration")) for name in outer.names("architectures")):
        raise outer.wrong("architectures", "tritwise runs only language models")
    keys = outer.section("text_config") if "text_config" in outer else outer
    for key in (*MUST_BE_OFF, "num_experts", "mlp_only_layers"):
        if keys.values.get(key):
            raise keys.wrong(key, "tritwise supports it only turned off")
    keys.one_of("attn_output_gate", True)
    keys.one_of("output_gate_type", "swish", "silu")
    keys.one_of("hidden_act", "silu", "swish")
    mlx = outer.section("quantization" if "quantization" in outer else "quantization_config")
    if "quant_method" in mlx:
        raise mlx.wrong("quant_method", "tritwise reads this model only in floats or as MLX packs it")
    tied = any(each.one_of("tie_word_embeddings", False, True) for each in (outer, keys))
    blocks = hadamard.mlx_blocks(outer) if model_type == hadamard.MLX_TYPE else {}
    return Description(_config(keys, "qwen3_5", "qwen35", False), not tied, None, mlx, blocks)


def _recurrence(keys: Settings, layers: int) -> Recurrence:
    interval: int | None = keys.size("full_attention_interval", 4)
    if kinds := keys.names("layer_types"):
        interval = attention_interval([kind == "linear_attention" for kind in kinds], layers)
    if interval is None or set(kinds) - {"linear_attention", "full_attention"}:
        raise keys.wrong("layer_types", "must be linear_attention, with full_attention at regular intervals")
    size = keys.size("linear_key_head_dim", 128)
    if keys.size("linear_value_head_dim", 128) != size:
        raise keys.wrong("linear_value_head_dim", f"must equal linear_key_head_dim, {size}")
    keys.one_of("linear_conv_kernel_dim", CONVOLUTION_TAPS)
    key_heads, value_heads = keys.size("linear_num_key_heads", 16), keys.size("linear_num_value_heads", 32)
    return Recurrence(interval, key_heads, value_heads, size, grouped=True)


def _bitnet_storage(keys: Settings) -> BitNetStorage:
    keys.one_of("quant_method", "bitnet")
    keys.one_of("use_rms_norm", False)
    divides = keys.one_of("linear_class", "bitlinear", "autobitlinear") == "bitlinear"
    online = keys.one_of("quantization_mode", "offline", "online") == "online"
    if "modules_to_not_convert" not in keys:
        return BitNetStorage(divides, online)
    names = keys.names("modules_to_not_convert")
    if not all(re.fullmatch(r"[\w.]+", name) for name in names):
        raise keys.wrong("modules_to_not_convert", "tritwise supports plain names there, not patterns")
    return BitNetStorage(divides, online, tuple(names))


def _config(keys: Settings, model_type: str, family: str, per_token: bool) -> Config:
    """Defaults are those of transformers' class for `model_type`."""
    is_bitnet, is_qwen, hybrid = model_type == "bitnet", model_type.startswith("qwen3"), family == "qwen35"
    width, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    head_dim = keys.size("head_dim", 256 if hybrid else 128 if is_qwen else max(1, width // heads))
    context = keys.size("max_position_embeddings", 32768 if is_qwen else 2048)
    rope = keys.section("rope_scaling" if keys.values.get("rope_scaling") else "rope_parameters")
    if "rope_theta" in keys.section("rope_parameters") and not ("rope_theta" in rope or "rope_theta" in keys):
        raise keys.wrong(
            "rope_scaling", "that hides the rope_theta in rope_parameters. Move its settings there"
        )
    layers = keys.size("num_hidden_layers")
    if hybrid:
        turned = rope.number("partial_rotary_factor", keys.number("partial_rotary_factor", 0.25))
        for key in "mrope_section", "mrope_interleaved":  # for text, every axis has the same position
            rope.get(key, 0)
    else:
        turned = rope.one_of("partial_rotary_factor", 1)
    config = Config(
        family=family,
        layers=layers,
        width=width,
        ffn_width=keys.size("intermediate_size"),
        heads=heads,
        kv_heads=keys.size("num_key_value_heads", heads),
        head_dim=head_dim,
        vocabulary=keys.size("vocab_size"),
        context=context,
        norm_eps=keys.number("rms_norm_eps", 1e-5 if is_bitnet else 1e-6),
        gate=keys.gate("hidden_act", "relu2" if is_bitnet else "silu"),
        rule="int8_per_token" if per_token else "float",
        rope_theta=rope.number("rope_theta", keys.number("rope_theta", 5e5 if is_bitnet else 1e4)),
        rope_dims=int(head_dim * turned),
        rope_scaling=_rope_scaling(rope, context),
        recurrence=_recurrence(keys, layers) if hybrid else None,
    )
    rope.refuse_others("type", "finetuned")
    return checked(config)


def _rope_scaling(rope: Settings, context: int) -> RopeScaling | None:
    kind = rope.one_of("rope_type" if "rope_type" in rope else "type", "default", "yarn", "linear", "llama3")
    if kind == "default":
        return None
    original = rope.size("original_max_position_embeddings", context)
    factor = rope.number("factor", context / original if kind == "yarn" else None)
    if kind == "linear":
        return RopeScaling(kind, factor, original)
    if kind == "llama3":
        fast, slow = rope.number("high_freq_factor"), rope.number("low_freq_factor")
        return RopeScaling(kind, factor, original, fast_turns=fast, slow_turns=slow)
    rope.one_of("truncate", True)
    magnitude = rope.number("attention_factor", yarn_magnitude(factor))
    fast, slow = rope.number("beta_fast", 32.0), rope.number("beta_slow", 1.0)
    return RopeScaling(kind, factor, original, magnitude, fast, slow)
