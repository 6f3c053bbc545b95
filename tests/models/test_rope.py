from dataclasses import replace

import numpy as np
import pytest

from tritwise.checkpoints import RopeScaling
from tritwise.models.rope import rope
from tritwise.models.synthetic import BONSAI_1_7B, BONSAI_8B, TINY

BONSAI_4B = replace(BONSAI_1_7B, rope_theta=5e6)
LLAMA_3 = replace(
    TINY, rope_theta=5e5, rope_scaling=RopeScaling("llama3", 32, 512, fast_turns=4, slow_turns=1)
)


def plain(config):
    return rope(replace(config, rope_scaling=None)).frequencies


@pytest.mark.parametrize(
    ("config", "low", "high"), [(BONSAI_1_7B, 17, 34), (BONSAI_4B, 15, 30), (BONSAI_8B, 20, 37)]
)
def test_yarn_of_the_released_models(config, low, high):
    ratios = rope(config).frequencies / plain(config)
    np.testing.assert_allclose(ratios, np.interp(np.arange(64), [low, high], [1, 0.25]), rtol=1e-6)
    assert rope(config).magnitude == pytest.approx(1.138629)


@pytest.mark.parametrize(
    ("config", "stated"),
    [
        (BONSAI_1_7B, {}),
        (replace(TINY, rope_scaling=RopeScaling("linear", 2, 1024)), {}),
        (LLAMA_3, {"low_freq_factor": 1.0, "high_freq_factor": 4.0}),
    ],
    ids=["yarn", "linear", "llama3"],
)
def test_matches_transformers(config, stated):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaling = config.rope_scaling
    parameters = {"rope_type": scaling.kind, "rope_theta": config.rope_theta, "factor": float(scaling.factor)}
    if scaling.kind != "linear":
        parameters["original_max_position_embeddings"] = scaling.original_context
    theirs = LlamaConfig(
        head_dim=config.head_dim, max_position_embeddings=config.context, rope_parameters=parameters | stated
    )
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[scaling.kind](theirs)
    np.testing.assert_allclose(rope(config).frequencies, frequencies.numpy(), rtol=1e-5)
    assert rope(config).magnitude == pytest.approx(magnitude)
