"""The decoder-only transformer. The families differ only in their config and in which tensors they have."""

import numpy as np

from tritwise.checkpoints.checkpoint import Checkpoint
from tritwise.coded import CodedMatrix, HostMatrix, stack
from tritwise.errors import ModelError
from tritwise.models.rope import rope
from tritwise.models.tensors import EMBEDDING, HEAD, ROPE_DIVISORS, check_tensors, ffn_norm
from tritwise.plan import (
    Attention,
    DeltaNet,
    Embed,
    Gate,
    Linear,
    Norm,
    Plan,
    Prepare,
    Rotation,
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
        self.rotations = checkpoint.rotations
        self.plan = Plan(self.config.context)
        divisors = self.tensors.get(ROPE_DIVISORS)
        self.rope = rope(self.config, None if divisors is None else self.vector(ROPE_DIVISORS))

    def record(self) -> Plan:
        add, embedding = self.plan.add, self.weight([EMBEDDING])
        x: Value = add(Embed(embedding, self.rotation([EMBEDDING])))  # [T, D]
        for index in range(self.config.layers):
            layer, recurrent = f"blk.{index}.", self.config.is_recurrent(index)
            mixed: Value = self.delta_net(layer, x) if recurrent else self.attention(layer, x)
            if index == self.config.layers - 1:  # rows that need no logits have now filled every cache
                mixed, x = add(Select(mixed)), add(Select(x))
            output = "ssm_out" if recurrent else "attn_output"
            x = self.project(layer, mixed, "attn_sub_norm", [output], residual=x)
            hidden = self.project(
                layer, x, ffn_norm(self.config), ["ffn_gate", "ffn_up"], gate=self.config.gate
            )
            x = self.project(layer, hidden, "ffn_sub_norm", ["ffn_down"], residual=x)
        head = self.weight([HEAD]) if HEAD in self.tensors else embedding
        rotation = self.rotation([HEAD if HEAD in self.tensors else EMBEDDING])
        final = add(
            Prepare(x, self.norm("output_norm"), "float" if self.rule == "float" else "int8", rotation)
        )
        add(Sample(add(Linear(final, head))))
        return self.plan

    def attention(self, layer: str, x: Value) -> Attention:
        config, gated = self.config, self.config.family == "qwen35"
        order = _gates_last(config.heads, config.kv_heads, config.head_dim) if gated else None
        qkv = self.project(layer, x, "attn_norm", ["attn_q", "attn_k", "attn_v"], order=order)
        norms = self.norm(layer + "attn_q_norm"), self.norm(layer + "attn_k_norm")
        return self.plan.add(
            Attention(qkv, config.heads, config.kv_heads, config.head_dim, self.rope, *norms, gated)
        )

    def delta_net(self, layer: str, x: Value) -> DeltaNet:
        sizes, norm = self.config.recurrence, self.norm(layer + "ssm_norm")
        assert sizes and norm
        decay = self.vector(layer + "ssm_a")
        if not (np.isfinite(decay) & (decay <= 0)).all():
            raise ModelError(
                f"{layer}ssm_a must hold negative numbers. The model is damaged, or wrongly converted."
            )
        op = DeltaNet(
            qkvz=self.project(layer, x, "attn_norm", ["attn_qkv", "attn_gate"]),
            rates=self.project(layer, x, "attn_norm", ["ssm_alpha", "ssm_beta"]),
            key_heads=sizes.key_heads,
            value_heads=sizes.value_heads,
            run=sizes.value_heads // sizes.key_heads if sizes.grouped else 1,
            head_dim=sizes.head_dim,
            taps=self.vector(layer + "ssm_conv1d.weight").T.copy(),
            decay=decay,
            decay_bias=self.vector(layer + "ssm_dt.bias"),
            norm=norm,
        )
        return self.plan.add(op)

    def project(
        self,
        layer: str,
        x: Value,
        norm: str,
        parts: list[str],
        gate: Gate | None = None,
        residual: Value | None = None,
        order: np.ndarray | None = None,
    ) -> Linear:
        """Norm `x` if this family has that norm, and multiply it by the parts joined into one matrix."""
        names = [f"{layer}{part}.weight" for part in parts]
        dense = [name for name in names if self.tensors[name].dense]
        if dense and dense != names and self.rule == self.config.rule == "int8_per_token":
            raise ModelError(
                f"Of {', '.join(names)}, only some are quantised and round their inputs per token, "
                "but tritwise multiplies them as one matrix."
            )
        rule = "float" if dense and self.rule == "int8_per_token" else self.rule
        prepared = self.plan.add(Prepare(x, self.norm(layer + norm), rule, self.rotation(names)))
        return self.plan.add(Linear(prepared, self.weight(names, bool(gate), order), gate, residual))

    def weight(self, names: list[str], interleave: bool = False, order: np.ndarray | None = None) -> Weight:
        parts = [self.tensors[name] for name in names]
        shape = sum(part.shape[0] for part in parts), parts[0].shape[1]

        def read() -> HostMatrix:
            matrix = stack([part.read() for part in parts], interleave)
            return matrix if order is None else matrix[order]

        return Weight(shape, read)

    def rotation(self, names: list[str]) -> Rotation | None:
        first, *others = {self.rotations.get(name) for name in names}
        if others:
            raise ModelError(
                f"{' and '.join(names)} are not rotated alike, but tritwise multiplies them as one matrix."
            )
        return first

    def norm(self, name: str) -> Norm | None:
        name += ".weight"
        return Norm(self.vector(name), self.config.norm_eps) if name in self.tensors else None

    def vector(self, name: str) -> np.ndarray:
        values = self.tensors[name].read()
        return values.dequantize() if isinstance(values, CodedMatrix) else np.asarray(values, np.float32)


def _gates_last(heads: int, kv_heads: int, head_dim: int) -> np.ndarray:
    """The order of rows that takes each query head's gate from behind that head to behind the values."""
    rows = np.arange(2 * (heads + kv_heads) * head_dim).reshape(-1, head_dim)
    return np.concatenate([rows[0 : 2 * heads : 2], rows[2 * heads :], rows[1 : 2 * heads : 2]]).ravel()
