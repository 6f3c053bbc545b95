"""The decoder-only transformer. Llama, Qwen3 and BitNet differ only in their config and their norms."""

from math import prod

import numpy as np

from tritwise.checkpoints.checkpoint import Checkpoint
from tritwise.coded import stack
from tritwise.models.rope import rope
from tritwise.models.tensors import EMBEDDING, HEAD, ROPE_DIVISORS, check_tensors
from tritwise.plan import (
    Attention,
    Embed,
    Gate,
    Linear,
    Norm,
    Plan,
    Prepare,
    Rule,
    Sample,
    Select,
    Value,
    Weight,
)


def record(checkpoint: Checkpoint, activations: Rule | None = None) -> Plan:
    """The forward pass. By default a model rounds as it was trained to, or else by "int8"."""
    check_tensors(checkpoint)
    if activations is None:
        activations = "int8" if checkpoint.config.rule == "float" else checkpoint.config.rule
    return _Decoder(checkpoint, activations).record()


class _Decoder:
    def __init__(self, checkpoint: Checkpoint, rule: Rule) -> None:
        self.config, self.tensors, self.rule = checkpoint.config, checkpoint.tensors, rule
        self.plan = Plan(self.config.context)
        divisors = self.tensors.get(ROPE_DIVISORS)
        self.rope = rope(self.config, None if divisors is None else self.vector(ROPE_DIVISORS))

    def record(self) -> Plan:
        add, embedding = self.plan.add, self.weight([EMBEDDING])
        x: Value = add(Embed(embedding))  # [T, D]
        for index in range(self.config.layers):
            layer = f"blk.{index}."
            mixed: Value = self.attention(layer, x)
            if index == self.config.layers - 1:  # rows that need no logits have now filled every cache
                mixed, x = add(Select(mixed)), add(Select(x))
            x = self.project(layer, mixed, "attn_sub_norm", ["attn_output"], residual=x)
            hidden = self.project(layer, x, "ffn_norm", ["ffn_gate", "ffn_up"], gate=self.config.gate)
            x = self.project(layer, hidden, "ffn_sub_norm", ["ffn_down"], residual=x)
        head = self.weight([HEAD]) if HEAD in self.tensors else embedding
        final = add(Prepare(x, self.norm("output_norm"), "float" if self.rule == "float" else "int8"))
        add(Sample(add(Linear(final, head))))
        return self.plan

    def attention(self, layer: str, x: Value) -> Attention:
        config = self.config
        qkv = self.project(layer, x, "attn_norm", ["attn_q", "attn_k", "attn_v"])
        norms = self.norm(layer + "attn_q_norm"), self.norm(layer + "attn_k_norm")
        return self.plan.add(
            Attention(qkv, config.heads, config.kv_heads, config.head_dim, self.rope, *norms)
        )

    def project(
        self,
        layer: str,
        x: Value,
        norm: str,
        parts: list[str],
        gate: Gate | None = None,
        residual: Value | None = None,
    ) -> Linear:
        """Norm `x` if this family has that norm, and multiply it by the parts joined into one matrix."""
        names = [f"{layer}{part}.weight" for part in parts]
        dense = any(self.tensors[name].nbytes >= 2 * prod(self.tensors[name].shape) for name in names)
        rule = "float" if dense and self.rule == "int8_per_token" else self.rule
        prepared = self.plan.add(Prepare(x, self.norm(layer + norm), rule))
        return self.plan.add(Linear(prepared, self.weight(names, interleave=bool(gate)), gate, residual))

    def weight(self, names: list[str], interleave: bool = False) -> Weight:
        parts = [self.tensors[name] for name in names]
        shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
        return Weight(shape, lambda: stack([part.read() for part in parts], interleave))

    def norm(self, name: str) -> Norm | None:
        name += ".weight"
        return Norm(self.vector(name), self.config.norm_eps) if name in self.tensors else None

    def vector(self, name: str) -> np.ndarray:
        return np.asarray(self.tensors[name].read())
