"""The tokenizer of a Hugging Face folder: tokenizer.json and the files beside it."""

from pathlib import Path
from typing import Any

import tokenizers

from tritwise.checkpoints.hf_model import TEMPLATE_FILES
from tritwise.checkpoints.settings import read_json
from tritwise.text.tokenizer import Tokenizer

FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def tokenizer_from_folder(folder: Path) -> Tokenizer:
    inner = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    named = {
        name: _content(value)
        for name in ("bos_token", "eos_token", "unk_token", "pad_token")
        if (value := settings.get(name))
    }
    _add_tokens(inner, settings)
    inner.no_padding()
    framed = inner.encode("a")  # shows what the post-processor puts around a text
    if framed.special_tokens_mask[:1] == [1]:
        named["bos_token"], settings["add_bos_token"] = framed.tokens[0], True

    stops = [inner.token_to_id(named["eos_token"])] if "eos_token" in named else []
    for file in ("generation_config.json", "config.json"):
        stated = read_json(folder / file).get("eos_token_id")
        stops += stated if isinstance(stated, list) else [stated]
    return Tokenizer(
        inner,
        named=named,
        add_bos=bool(settings.get("add_bos_token")),
        stops=[token for token in stops if token is not None],
        templates=_templates(folder, settings.get("chat_template")),
    )


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def _add_tokens(inner: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """Those that only tokenizer_config.json has, or has with other flags, which transformers adds too."""
    listed = settings.get("added_tokens_decoder") or {}
    inner.add_tokens(
        [
            tokenizers.AddedToken(entry["content"], **{flag: entry[flag] for flag in FLAGS if flag in entry})
            for entry in (listed[token] for token in sorted(listed, key=int))
        ]
    )
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = [settings.get("bos_token"), settings.get("eos_token")]
    texts = map(_content, filter(None, [*named, *(extra.values() if isinstance(extra, dict) else extra)]))
    inner.add_special_tokens([text for text in texts if inner.token_to_id(text) is None])


def _templates(folder: Path, stated: Any) -> dict[str, str]:
    if (folder / TEMPLATE_FILES["default"]).is_file():
        files = {use: folder / name for use, name in TEMPLATE_FILES.items()}
        return {use: file.read_text("utf-8-sig") for use, file in files.items() if file.is_file()}
    if isinstance(stated, list):
        return {entry["name"]: entry["template"] for entry in stated}
    return {"default": stated} if stated else {}
