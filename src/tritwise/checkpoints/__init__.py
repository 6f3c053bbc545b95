"""GGUF and safetensors models, read into a config, tensors and the raw material of a tokenizer."""

from tritwise.checkpoints.checkpoint import Checkpoint, Config, RopeScaling, Tensor
from tritwise.checkpoints.hub import SHORT_NAMES
from tritwise.checkpoints.opening import open_checkpoint

__all__ = ["SHORT_NAMES", "Checkpoint", "Config", "RopeScaling", "Tensor", "open_checkpoint"]
