"""The output head of a packed model, which can be over half of what a token has to read."""

import torch
from torch import Tensor, nn

from tritwise.torch_ops.library import autocast_type, is_traced, linear_at_once, needs_grad

FEW_ROWS = 4  # bound by memory, where our kernel reads 55 GB/s and PyTorch's 22 (Zen 5, two cores)
TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Head(nn.Linear):
    """`nn.Linear` with the same weights, which decodes on our dense CPU kernel."""

    def forward(self, input: Tensor) -> Tensor:
        x, weight, bias = input, self.weight, self.bias
        if (
            is_traced(x)
            or not (x.is_cpu and type(weight) is nn.Parameter and weight.is_contiguous())
            or x.numel() > FEW_ROWS * self.in_features
            or not (x.dtype is weight.dtype is autocast_type(x) and x.dtype in TYPES)
            or needs_grad(x, weight, bias)
        ):
            return super().forward(x)
        return linear_at_once(x, weight, bias, "float")
