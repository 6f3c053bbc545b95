"""llama.cpp, through llama-cpp-python 0.3.36 or later, which must be installed by hand."""

import os

import numpy as np
import pytest

IDS = np.random.default_rng(0).integers(0, 301, 40).tolist()
ROUNDED_ERROR = 6e-2  # llama.cpp rounds activations to int8, for some types with one scale per 256


def bindings():
    return pytest.importorskip("llama_cpp", reason="llama-cpp-python is not installed")


def their_tokens(path, texts):
    llama = bindings()
    settings = llama.llama_model_default_params()
    settings.vocab_only = True
    model = llama._internals.LlamaModel(path_model=str(path), params=settings, verbose=False)
    return [model.tokenize(text.encode(), add_bos=True, special=True) for text in texts]


def their_logits(path, ids, rows):
    """In steps of `rows` tokens."""
    llama = bindings()
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(os.fsencode(path), llama.llama_model_default_params())
    assert model, f"llama.cpp cannot load {path}"
    settings = llama.llama_context_default_params()
    settings.n_ctx = settings.n_batch = 1024
    settings.n_threads = settings.n_threads_batch = 1
    context, batch = llama.llama_init_from_model(model, settings), llama.llama_batch_init(rows, 0, 1)
    vocabulary, steps = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model)), []
    for first in range(0, len(ids), rows):
        batch.n_tokens = min(rows, len(ids) - first)
        for row in range(batch.n_tokens):
            batch.token[row], batch.pos[row], batch.logits[row] = ids[first + row], first + row, True
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
        assert llama.llama_decode(context, batch) == 0
        steps.append(
            np.ctypeslib.as_array(llama.llama_get_logits(context), (batch.n_tokens, vocabulary)).copy()
        )
    llama.llama_batch_free(batch)
    llama.llama_free(context)
    llama.llama_model_free(model)
    return np.concatenate(steps)
