"""A model with real outliers, for measuring what rounding its activations costs."""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.runtime.published import smollm_folder
from tests.support.containers import write_gguf
from tests.support.models import logits
from tritwise.cli.model_check import TEXT


def smollm_q8_0(folder):
    """SmolLM2 as Q8_0, 512 tokens of prose and code, and the float model's logits."""
    model = AutoModelForCausalLM.from_pretrained(smollm_folder(), dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(smollm_folder())(f"{TEXT}\n\n{topics['for']}\n{topics['assert']}")
    ids = ids["input_ids"][:512]
    return write_gguf(model, folder / "Q8_0.gguf", "Q8_0"), ids, logits(model, ids)
