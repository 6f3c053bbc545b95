"""The tokenizer of a Hugging Face folder: tokenizer.json and the files beside it."""

from pathlib import Path
from typing import Any

import tokenizers

from tritwise.checkpoints.settings import read_json
from tritwise.text.tokenizer import Tokenizer


def tokenizer_from_folder(folder: Path) -> Tokenizer:
    inner = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    named = {
        name: value["content"] if isinstance(value, dict) else value
        for name in ("bos_token", "eos_token", "unk_token", "pad_token")
        if (value := settings.get(name))
    }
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


def _templates(folder: Path, stated: Any) -> dict[str, str]:
    if (file := folder / "chat_template.jinja").is_file():
        return {"default": file.read_text("utf-8-sig")}
    if isinstance(stated, list):
        return {entry["name"]: entry["template"] for entry in stated}
    return {"default": stated} if stated else {}
