"""Small random transformers models, the oracle for every container."""

import copy

import numpy as np
import torch
import transformers

SIZES = {
    "vocab_size": 301,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 256}
FAMILIES = {
    "llama": {"tie_word_embeddings": False},
    "qwen3": {"tie_word_embeddings": True, "head_dim": 128, "rope_parameters": YARN},  # not hidden / heads
    "bitnet": {"tie_word_embeddings": True},
    "qwen3_5_text": {
        "tie_word_embeddings": False,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
    },
}


def random_model(family, weights="float", seed=0, **overrides):
    """A float32 model whose weights are exact in float16 and in bfloat16.

    `weights` is "float"; "ternary" or "binary", with a scale per 256 weights, embedding and head included;
    "ternary_128" or "ternary_64", likewise; or "bitnet", where only the projections are ternary, each with
    one scale.
    """
    settings = copy.deepcopy(SIZES | FAMILIES[family] | overrides)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings)
    )
    rng = np.random.default_rng(seed)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            values = rng.uniform(0.5, 1.5, parameter.shape)
        elif parameter.ndim == 3:  # a convolution
            values = rng.normal(0, 0.5, parameter.shape)
        else:
            kind = "float" if weights == "bitnet" and not is_projection(name) else weights
            values = _matrix(rng, kind, *parameter.shape) * parameter.shape[1] ** -0.5
        parameter.data = torch.tensor(values).bfloat16().half().float()
    return model.eval()


def _matrix(rng, kind, rows, columns):
    if kind == "float":
        return rng.normal(size=(rows, columns))
    levels = rng.choice([-1, 1] if kind == "binary" else [-1, 0, 1], (rows, columns))
    if kind == "bitnet":
        return levels * rng.uniform(0.8, 1.6)
    group = int(kind.partition("_")[2] or 256)
    return levels * rng.uniform(0.8, 1.6, (rows, -(-columns // group))).repeat(group, axis=1)[:, :columns]


def is_projection(name):
    return name.endswith("_proj.weight")


def arrays(model):
    """The model's tensors under transformers' names, with no head if it is tied."""
    return {name: parameter.detach().numpy() for name, parameter in model.named_parameters()}


def logits(model, ids):
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return model(torch.tensor([list(ids)])).logits[0].float().numpy()


def as_bitnet(model, online=False):
    """A copy that rounds its projections' inputs per token, and if `online` makes their weights ternary."""
    from transformers.integrations.bitnet import AutoBitLinear

    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if is_projection(name + ".weight"):
            layer = AutoBitLinear(*module.weight.shape[::-1], False, dtype=torch.float32, online_quant=online)
            layer.weight = module.weight
            model.set_submodule(name, layer)
    return model


def worst_error(actual, expected):
    """The largest relative L2 error of a row of logits."""
    return float((np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max())
