"""A GGUF file's `<architecture>.*` keys as a `Config`. Keys that are not understood are refused."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from tritwise.checkpoints import hadamard
from tritwise.checkpoints.checkpoint import Config, Recurrence, RopeScaling
from tritwise.checkpoints.problems import Problem, brief
from tritwise.checkpoints.settings import (
    Settings,
    attention_interval,
    checked,
    unknown_setting,
    yarn_magnitude,
)
from tritwise.checkpoints.stored import Stored
from tritwise.plan import CONVOLUTION_TAPS, Gate, Rule

FAMILIES = {
    "llama": "llama",
    "qwen3": "qwen3",
    "qwen35": "qwen35",
    "bitnet": "bitnet",
    "bitnet-25": "bitnet",
    "bitnet-b1.58": "bitnet",
}
# No key names BitNet's activation, and converters give either model either architecture.
BITNET_GATES: dict[int, Gate] = {128256: "relu2", 32002: "silu"}  # 2B4T and 1bitLLM, by vocabulary
# Nor does any key mark a Llama trained as a BitNet, but its type or its tokenizer gives it away.
BITNET_FORMATS = ("i2_s", "iq2_bn")
TERNARY_FORMATS = ("tq1_0", "tq2_0", "q2_0", "pq2_0", "ptq1_0")
BITNET_TOKENIZERS = ("falcon_e", "falcon3")
RULE_KEY = "tritwise.activations"  # in files that we write; it leaves nothing to infer
LAYER = re.compile(r"blk\.([0-9]{1,9})\.")


def architecture(metadata: Mapping[str, Any]) -> str:
    name = Settings(metadata).get("general.architecture")
    if not isinstance(name, str) or name not in FAMILIES:
        raise Problem(f"its architecture is {brief(name)}, but tritwise runs only {', '.join(FAMILIES)}")
    for key in metadata:
        if key.startswith("prism.") and not key.startswith(hadamard.PREFIX):
            raise unknown_setting(key)
    return name


def draft_test(metadata: Mapping[str, Any]) -> Callable[[str], bool]:
    """Tells by its name whether a tensor belongs to a draft block, which only speculative decoding uses."""
    keys = Settings(metadata)
    if architecture(metadata) != "qwen35":
        return lambda name: False
    drafts = range(_layers(keys, "qwen35."), keys.size("qwen35.block_count"))
    return lambda name: (layer := LAYER.match(name)) is not None and int(layer[1]) in drafts


def _layers(keys: Settings, prefix: str = "") -> int:
    blocks, drafts = keys.size(prefix + "block_count"), keys.get(prefix + "nextn_predict_layers", 0)
    if type(drafts) is not int or not 0 <= drafts < blocks:
        raise keys.wrong(prefix + "nextn_predict_layers", f"must be a whole number below {blocks}")
    return blocks - drafts


def read_config(metadata: Mapping[str, Any], tensors: Mapping[str, Stored]) -> Config:
    name = architecture(metadata)
    prefix = "llm." if f"{name}.block_count" not in metadata and "llm.block_count" in metadata else f"{name}."
    values = {key.removeprefix(f"{name}."): metadata[key] for key in metadata if key.startswith(f"{name}.")}
    if prefix == "llm.":  # as oxibonsai writes them
        values |= {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
    keys = Settings(values, prefix)

    hybrid = name == "qwen35"
    layers = _layers(keys) if hybrid else keys.size("block_count")
    embedding = _matrix(tensors, "token_embd.weight")
    first = _matrix(tensors, "blk.0.ffn_up.weight" if hybrid else "blk.0.attn_q.weight")
    heads, context = keys.size("attention.head_count"), keys.size("context_length")
    head_dim = keys.size("attention.key_length", None if hybrid else max(1, first.shape[0] // heads))
    vocabulary = keys.size("vocab_size", embedding.shape[0])
    inferred = _rule(FAMILIES[name], first.format, metadata.get("tokenizer.ggml.pre"))
    config = Config(
        family=FAMILIES[name],
        layers=layers,
        width=keys.size("embedding_length"),
        ffn_width=keys.size("feed_forward_length"),
        heads=heads,
        kv_heads=keys.size("attention.head_count_kv", heads),
        head_dim=head_dim,
        vocabulary=vocabulary,
        context=context,
        norm_eps=keys.number("attention.layer_norm_rms_epsilon"),
        gate=keys.gate("hidden_activation", _gate(name, vocabulary)),
        rule=Settings(metadata).one_of(RULE_KEY, *dict.fromkeys([inferred, "float", "int8_per_token"])),
        rope_theta=keys.number("rope.freq_base", 10000.0),
        rope_dims=keys.size("rope.dimension_count", head_dim),
        rope_scaling=_rope_scaling(keys, context),
        recurrence=_recurrence(keys, layers) if hybrid else None,
    )
    keys.one_of("attention.value_length", head_dim)
    keys.one_of("attention.causal", True)
    for key in ("expert_count", "expert_used_count", "attention.sliding_window", "use_parallel_residual"):
        keys.one_of(key, 0)
    keys.refuse_others("rope.scaling.finetuned")
    return checked(config)


def _recurrence(keys: Settings, layers: int) -> Recurrence:
    interval: int | None = keys.size("full_attention_interval", 4)
    if "attention.recurrent_layers" in keys:
        interval = attention_interval(keys.integers("attention.recurrent_layers")[:layers].tolist(), layers)
    if interval is None:
        raise keys.wrong("attention.recurrent_layers", "attention must come at regular intervals")
    key_heads, value_heads, size = map(keys.size, ("ssm.group_count", "ssm.time_step_rank", "ssm.state_size"))
    keys.one_of("ssm.conv_kernel", CONVOLUTION_TAPS)
    keys.one_of("ssm.inner_size", value_heads * size)
    keys.get("rope.dimension_sections", 0)  # for text, every axis has the same position
    return Recurrence(interval, key_heads, value_heads, size, grouped=False)


def _matrix(tensors: Mapping[str, Stored], name: str) -> Stored:
    if name not in tensors:
        raise Problem(f"it lacks the tensor {name}")
    if len(tensors[name].shape) != 2:
        raise Problem(f"{name} has shape {tensors[name].shape}, but must be a matrix")
    return tensors[name]


def _gate(name: str, vocabulary: int) -> Gate:
    if FAMILIES[name] != "bitnet":
        return "silu"
    return BITNET_GATES.get(vocabulary, "silu" if name == "bitnet" else "relu2")


def _rule(family: str, stored_as: str, tokenizer: Any) -> Rule:
    falcon = isinstance(tokenizer, str) and tokenizer in BITNET_TOKENIZERS and stored_as in TERNARY_FORMATS
    if family == "bitnet" or (family == "llama" and (falcon or stored_as in BITNET_FORMATS)):
        return "int8_per_token"
    return "float"


def _rope_scaling(keys: Settings, context: int) -> RopeScaling | None:
    kind = keys.one_of("rope.scaling.type", "linear", "yarn", "none")
    original = keys.size("rope.scaling.original_context_length", context)
    key = "rope.scaling.factor" if "rope.scaling.factor" in keys else "rope.scale_linear"
    value = keys.get(key, 0)
    factor = 1.0 if kind == "none" or (type(value) in (int, float) and value == 0) else keys.number(key)
    magnitude = keys.number("rope.scaling.attn_factor", 1.0)
    if kind != "yarn":
        return None if factor == magnitude == 1 else RopeScaling("linear", factor, original, magnitude)
    keys.one_of("rope.scaling.yarn_ext_factor", 1)
    return RopeScaling(
        "yarn",
        factor,
        original,
        magnitude * keys.number("rope.scaling.yarn_attn_factor", yarn_magnitude(factor)),
        keys.number("rope.scaling.yarn_beta_fast", 32.0),
        keys.number("rope.scaling.yarn_beta_slow", 1.0),
    )
