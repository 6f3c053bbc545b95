"""A plan's weights and cache on the GPU, and the launches of one pass over its ops.

A `Prepare` launches nothing: the product that reads it norms, rotates and rounds its input. So a layer of
the usual decoder is five launches when decoding, each of which loads its weights while the one before it
runs.
"""

from contextlib import nullcontext
from functools import cache, partial

import numpy as np
import torch

from tritwise.backends.cuda import message, weights
from tritwise.backends.cuda.attention import Heads, Layer, Turning
from tritwise.backends.cuda.decode_attention import attend_decoding
from tritwise.backends.cuda.delta import Recurrence, delta_net
from tritwise.backends.cuda.dense import dense_product
from tritwise.backends.cuda.embed import embed
from tritwise.backends.cuda.gpu import Gpu
from tritwise.backends.cuda.message import Limits, Shape
from tritwise.backends.cuda.operands import Epilogue, Source, Target
from tritwise.backends.cuda.packed import packed_product
from tritwise.backends.cuda.prompt_attention import attend_prompts
from tritwise.backends.cuda.rotation import Signs, rotate
from tritwise.backends.cuda.sampling import sample
from tritwise.backends.cuda.slabs import Slabs
from tritwise.backends.cuda.weights import CudaPacked
from tritwise.backends.loading import load_weights
from tritwise.coded import CodedMatrix, HostMatrix
from tritwise.plan import (
    Attention,
    DeltaNet,
    Embed,
    Linear,
    Norm,
    Op,
    Plan,
    Prepare,
    Rotation,
    Select,
    sources,
)
from tritwise.step import MAX_OUTPUTS, MAX_ROWS, MAX_SLOTS, PAGE_TOKENS

Values = dict[Op, torch.Tensor]


class Forward:
    def __init__(self, gpu: Gpu, plan: Plan, stream: torch.cuda.Stream | None = None) -> None:
        self.gpu, self.head = gpu, plan.logits
        self.ops = [op for op in plan.ops[:-1] if not isinstance(op, Prepare)]
        self.last_reader: dict[Op, Op] = {value: op for op in self.ops for value in sources(op)}
        self.cache = Slabs(gpu, PAGE_TOKENS * plan.cache_bytes_per_token, torch.float16, "cache pages")
        self.states = Slabs(gpu, plan.state_bytes, torch.float32, "recurrent states")
        self.weights = load_weights(plan, partial(self._place, stream))
        self.norms: dict[Norm | None, tuple[torch.Tensor | None, float | None]] = {None: (None, None)}
        self.layers: dict[Attention, tuple[Heads, Layer]] = {}
        self.signs: dict[Rotation, Signs] = {}
        self.recurrences: dict[DeltaNet, Recurrence] = {}
        self._load()

        heads = [shape for shape, _ in self.layers.values()]
        self.limits = Limits(
            tile_tokens=min((each.tile_rows // each.group for each in heads), default=MAX_ROWS),
            short_context=min((each.first_block for each in heads), default=plan.context),
            recurrent=bool(self.recurrences),
        )
        self.words = gpu.zeros(message.capacity(plan.context, self.head.width), dtype=torch.int64)
        self.sampled = gpu.zeros(MAX_SLOTS, dtype=torch.int32)
        self.logits = gpu.empty(MAX_OUTPUTS, self.head.width)
        self.results = gpu.zeros(MAX_OUTPUTS, 2, dtype=torch.int32)

    def _load(self) -> None:
        frequencies, start, state_start = cache(lambda rope: self._vector(rope.frequencies)), 0, 0
        for op in self.ops:
            match op:
                case Embed():
                    self._load_rotation(op.rotation)
                case Linear():
                    self._load_norm(op.x.norm)
                    self._load_rotation(op.x.rotation)
                case Attention():
                    rotation = frequencies(op.rope), float(op.rope.magnitude)
                    queries, keys = (
                        Turning(*self._load_norm(norm), *rotation) for norm in (op.q_norm, op.k_norm)
                    )
                    self.layers[op] = Heads.of(op), Layer(queries, keys, self.cache.origin, start)
                    start += 2 * op.kv_heads * PAGE_TOKENS * op.head_dim
                case DeltaNet():
                    vectors = map(self._vector, (op.taps, op.decay, op.decay_bias, op.norm.gain))
                    self.recurrences[op] = Recurrence(
                        self.states.origin, state_start, float(op.norm.eps), *vectors
                    )
                    state_start += op.state_bytes // 4

    def _place(self, stream: torch.cuda.Stream | None, host: HostMatrix) -> CudaPacked | torch.Tensor:
        with torch.cuda.stream(stream) if stream else nullcontext():  # each thread has its own current one
            return weights.pack(self.gpu, host) if isinstance(host, CodedMatrix) else self.gpu.upload(host)

    def _load_norm(self, norm: Norm | None) -> tuple[torch.Tensor | None, float | None]:
        if norm is not None and norm not in self.norms:
            self.norms[norm] = self._vector(norm.gain), float(norm.eps)
        return self.norms[norm]

    def _load_rotation(self, rotation: Rotation | None) -> None:
        if rotation is not None and rotation not in self.signs:
            self.signs[rotation] = Signs(self._vector(rotation.signs), rotation.block)

    def _vector(self, values: np.ndarray) -> torch.Tensor:
        return self.gpu.upload(values.astype(np.float32))

    def launch(self, shape: Shape) -> None:
        """Run the step whose message is in `words`. What is launched depends on nothing but `shape`."""
        _, segments, outputs, tiles, _ = self.words.tensor_split(shape.starts)
        outputs = outputs.view(-1, message.OUTPUT_WORDS.value)
        values: Values = {}
        for op in self.ops:
            if isinstance(op, Embed):
                values[op] = self._embed(op, shape.rows)
            elif isinstance(op, Select):
                x = values[op.x]
                values[op] = x.index_select(0, outputs[:, message.ROW.value]) if shape.selects else x
            elif isinstance(op, Attention):
                values[op] = self._attend(op, values[op.qkv], tiles, shape.long)
            elif isinstance(op, DeltaNet):
                operands = self.words, segments, values[op.qkvz], values[op.rates]
                values[op] = delta_net(self.gpu, op, self.recurrences[op], *operands)
            elif isinstance(op, Linear):
                values[op] = self._multiply(op, values)
            for value in sources(op):
                if self.last_reader[value] is op:
                    values.pop(value, None)
        if shape.samples:
            sample(self.gpu, values[self.head], self.words, outputs, self.sampled, self.results)

    def _embed(self, op: Embed, rows: int) -> torch.Tensor:
        x = self.gpu.empty(rows, op.width)
        embed(self.gpu, self.weights[op.table], self.words, self.sampled, x)
        if op.rotation is None:
            return x
        return rotate(self.gpu, Source.of(x), self.signs[op.rotation], inverse=True)

    def _attend(self, op: Attention, qkv: torch.Tensor, tiles: torch.Tensor, long: bool) -> torch.Tensor:
        out = self.gpu.empty(len(qkv), op.width)
        if len(tiles):
            attend_prompts(self.gpu, *self.layers[op], self.words, tiles, qkv, out)
        else:
            attend_decoding(self.gpu, *self.layers[op], self.words, long, qkv, out)
        return out

    def _multiply(self, op: Linear, values: Values) -> torch.Tensor:
        x, w = values[op.x.x], self.weights[op.weight]
        y = self.logits[: len(x)] if op is self.head else self.gpu.empty(len(x), op.width)
        epilogue: Epilogue = op.gate or "store"
        if op.residual is not None:
            epilogue, residual = "add", values[op.residual]
            needed = (v for v in values if v is op.x.x or self.last_reader.get(v, op) is not op)
            shared = op is self.head or any(values[value] is residual for value in needed)
            y = y.copy_(residual) if shared else residual
        if not len(x):
            return y
        source, target = Source.of(x, *self.norms[op.x.norm]), Target.of(y)
        signs = self.signs[op.x.rotation] if op.x.rotation else None
        if isinstance(w, CudaPacked):
            packed_product(self.gpu, source, w, op.x.rule, target, epilogue, signs)
        else:
            source = Source.of(rotate(self.gpu, source, signs)) if signs else source
            dense_product(self.gpu, source, w, target, epilogue)
        return y
