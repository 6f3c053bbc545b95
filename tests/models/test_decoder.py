from dataclasses import replace

import numpy as np
import pytest

from tritwise.checkpoints import Tensor
from tritwise.errors import ModelError
from tritwise.models.decoder import record
from tritwise.models.synthetic import CODINGS, SHAPES, TINY, random_checkpoint
from tritwise.plan import Attention, Embed, Linear, Prepare, Select
from tritwise.runtime import Model

BITNET = replace(TINY, family="bitnet", gate="relu2", rule="int8_per_token")


def ops(plan, kind):
    return [op for op in plan.ops if isinstance(op, kind)]


def with_tensors(checkpoint, changes):
    tensors = {name: tensor for name, tensor in {**checkpoint.tensors, **changes}.items() if tensor}
    return replace(checkpoint, tensors=tensors)


def vector(values):
    return Tensor(values.shape, "f32", values.nbytes, lambda: values)


@pytest.mark.parametrize(
    ("config", "coding", "override", "projections", "head"),
    [
        (TINY, "ternary", None, "int8", "int8"),
        (TINY, "ternary", "float", "float", "float"),
        (BITNET, "ternary_tensor", None, "int8_per_token", "int8"),
        (BITNET, "f16", None, "float", "int8"),
    ],
)
def test_rounding_follows_training_and_spares_the_head(config, coding, override, projections, head):
    rules = [op.rule for op in ops(record(random_checkpoint(config, coding), override), Prepare)]
    assert rules == [projections] * 4 * config.layers + [head]


@pytest.mark.parametrize("tied", [True, False])
def test_a_tied_head_is_the_embedding(tied):
    plan = record(random_checkpoint(TINY, tied=tied))
    assert (plan.logits.weight is ops(plan, Embed)[0].table) == tied


def test_prompt_rows_end_at_the_last_attention():
    plan = record(random_checkpoint(TINY))
    after = plan.ops[plan.ops.index(ops(plan, Attention)[-1]) + 1 :]
    assert after[:2] == ops(plan, Select) and sum(isinstance(op, Linear) for op in after) == 4


def test_rope_freqs_divide_the_frequencies():
    checkpoint, divisors = random_checkpoint(TINY), np.linspace(1, 8, 32, dtype=np.float32)
    plain, scaled = (
        ops(record(each), Attention)[0].rope.frequencies
        for each in (checkpoint, with_tensors(checkpoint, {"rope_freqs.weight": vector(divisors)}))
    )
    np.testing.assert_allclose(scaled * divisors, plain, rtol=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        "blk.0.attn_sub_norm.weight",
        "blk.0.attn_q_norm_in.weight",
        "blk.0.attn_q.bias",
        "blk.1.ffn_up.scale",
        "blk.2.attn_norm.weight",
        "rope_factors_short.weight",
    ],
)
def test_an_unused_tensor_is_refused_by_name(name):
    with pytest.raises(ModelError, match=f"{name}.*does not use"):
        record(with_tensors(random_checkpoint(TINY), {name: vector(np.ones(256, np.float32))}))


@pytest.mark.parametrize(
    ("tensor", "message"), [(None, "lacks"), (vector(np.ones(7, np.float32)), r"\(7,\)")]
)
def test_a_missing_or_misshapen_tensor_is_refused_by_name(tensor, message):
    with pytest.raises(ModelError, match=message) as raised:
        record(with_tensors(random_checkpoint(BITNET), {"blk.1.ffn_sub_norm.weight": tensor}))
    assert "blk.1.ffn_sub_norm.weight" in str(raised.value)


@pytest.mark.parametrize("coding", CODINGS)
def test_random_models_are_repeatable_and_well_scaled(coding):
    first, second = (Model(random_checkpoint(TINY, coding), "reference").logits([1, 2, 3]) for _ in range(2))
    assert np.array_equal(first, second) and 1.3 < first.std() < 3


@pytest.mark.parametrize(("shape", "count"), [("bonsai-1.7b", 310), ("bonsai-8b", 399), ("bitnet-2b4t", 332)])
def test_named_shapes_have_as_many_tensors_as_the_released_files(shape, count):
    assert len(SHAPES[shape]().tensors) == count
