"""Between text and tokens: tokenizers, chat templates, and the reading of replies."""

from tritwise.checkpoints.checkpoint import Checkpoint
from tritwise.errors import ModelError, TritwiseError
from tritwise.text.folder import tokenizer_from_folder
from tritwise.text.gguf import tokenizer_from_gguf
from tritwise.text.tokenizer import Tokenizer


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    in_folder = checkpoint.folder is not None and (checkpoint.folder / "tokenizer.json").is_file()
    return in_folder or "tokenizer.ggml.tokens" in checkpoint.metadata


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    name = checkpoint.name
    if not has_tokenizer(checkpoint):
        lack = "tokenizer.json" if checkpoint.folder else "tokenizer"
        raise ModelError(f"{name} has no {lack}, so it can only be given token ids.")
    try:
        if "tokenizer.ggml.tokens" in checkpoint.metadata:
            return tokenizer_from_gguf(checkpoint.metadata)
        assert checkpoint.folder
        return tokenizer_from_folder(checkpoint.folder)
    except TritwiseError:
        raise
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise ModelError(f"The tokenizer of {name} is damaged: {error!r:.200}") from error
