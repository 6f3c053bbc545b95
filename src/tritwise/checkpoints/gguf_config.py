"""A GGUF file's `<architecture>.*` keys as a `Config`. Keys that are not understood are refused."""

from collections.abc import Mapping
from typing import Any

from tritwise.checkpoints.checkpoint import Config, RopeScaling
from tritwise.checkpoints.problems import Problem, brief
from tritwise.checkpoints.settings import Settings, checked, unknown_setting, yarn_magnitude
from tritwise.checkpoints.stored import Stored
from tritwise.plan import Gate, Rule

FAMILIES = {
    "llama": "llama",
    "qwen3": "qwen3",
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


def architecture(metadata: Mapping[str, Any]) -> str:
    name = Settings(metadata).get("general.architecture")
    if not isinstance(name, str) or name not in FAMILIES:
        raise Problem(f"its architecture is {brief(name)}, but tritwise runs only {', '.join(FAMILIES)}")
    for key in metadata:
        if key.startswith("prism."):
            raise unknown_setting(key)
    return name


def read_config(metadata: Mapping[str, Any], tensors: Mapping[str, Stored]) -> Config:
    name = architecture(metadata)
    prefix = "llm." if f"{name}.block_count" not in metadata and "llm.block_count" in metadata else f"{name}."
    values = {key.removeprefix(f"{name}."): metadata[key] for key in metadata if key.startswith(f"{name}.")}
    if prefix == "llm.":  # as oxibonsai writes them
        values |= {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
    keys = Settings(values, prefix)

    embedding, queries = (_matrix(tensors, part) for part in ("token_embd.weight", "blk.0.attn_q.weight"))
    heads, context = keys.size("attention.head_count"), keys.size("context_length")
    head_dim = keys.size("attention.key_length", max(1, queries.shape[0] // heads))
    vocabulary = keys.size("vocab_size", embedding.shape[0])
    config = Config(
        family=FAMILIES[name],
        layers=keys.size("block_count"),
        width=keys.size("embedding_length"),
        ffn_width=keys.size("feed_forward_length"),
        heads=heads,
        kv_heads=keys.size("attention.head_count_kv", heads),
        head_dim=head_dim,
        vocabulary=vocabulary,
        context=context,
        norm_eps=keys.number("attention.layer_norm_rms_epsilon"),
        gate=keys.gate("hidden_activation", _gate(name, vocabulary)),
        rule=_rule(FAMILIES[name], queries.format, metadata.get("tokenizer.ggml.pre")),
        rope_theta=keys.number("rope.freq_base", 10000.0),
        rope_dims=keys.size("rope.dimension_count", head_dim),
        rope_scaling=_rope_scaling(keys, context),
    )
    keys.one_of("attention.value_length", head_dim)
    keys.one_of("attention.causal", True)
    for key in ("expert_count", "expert_used_count", "attention.sliding_window", "use_parallel_residual"):
        keys.one_of(key, 0)
    keys.refuse_others("rope.scaling.finetuned")
    return checked(config)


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
