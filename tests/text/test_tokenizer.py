import json
import shutil
from dataclasses import replace

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tests.runtime.published import llama_cpp_file, smollm_folder
from tests.text.vocabularies import byte_metadata, byte_tokenizer, real_metadata, real_tokenizer
from tritwise.checkpoints.repairs import repair_bitnet
from tritwise.errors import ArgumentError, ModelError
from tritwise.export.vocabulary import tokenizer_keys
from tritwise.models.synthetic import SHAPES
from tritwise.text import load_tokenizer
from tritwise.text.folder import tokenizer_from_folder
from tritwise.text.gguf import CONTROL, NORMAL, USER_DEFINED, tokenizer_from_gguf
from tritwise.text.template import ChatTemplate

KINDS = ["llama-bpe", "qwen2", "llama-spm", "smollm"]


def llama_cpp_cases(name):
    texts = (
        llama_cpp_file(f"ggml-vocab-{name}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    )
    lines = llama_cpp_file(f"ggml-vocab-{name}.gguf.out").read_text().splitlines()
    return [(text, list(map(int, line.split()))) for text, line in zip(texts[:-1], lines, strict=True)]


@pytest.mark.parametrize(
    "name", ["llama-bpe", "qwen2", "qwen35", "gpt-2", "mpt", "falcon", "starcoder", "refact", "llama-spm"]
)
def test_matches_llama_cpp(name):
    tokenizer = real_tokenizer(name) if name in KINDS else tokenizer_from_gguf(real_metadata(name))
    for text, expected in llama_cpp_cases(name):
        assert tokenizer.encode(text, bos=False) == expected, text
        assert tokenizer.decode(expected) == text


def test_smollm_as_gguf_matches_its_tokenizer_json():
    original = tokenizers.Tokenizer.from_file(str(smollm_folder() / "tokenizer.json"))
    tokens = [original.id_to_token(token) for token in range(original.get_vocab_size())]
    types = [CONTROL if token < 17 else NORMAL for token in range(len(tokens))]
    merges = [" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]]
    rebuilt = byte_tokenizer(pre="smollm", tokens=tokens, token_type=types, merges=merges)
    for text, _ in llama_cpp_cases("gpt-2"):
        assert rebuilt.encode(text) == real_tokenizer("smollm").encode(text) == original.encode(text).ids


def test_falcon_e_splits_punctuation_then_words_then_digits():
    tokenizer = load_tokenizer(replace(SHAPES["tiny"](), metadata=byte_metadata(pre="falcon_e")))
    words = tokenizer.inner.pre_tokenizer.pre_tokenize_str("it's $42, `ok`")
    assert [word for word, _ in words] == ["it", "'", "s", "Ġ", "$", "4", "2", ",", "Ġ", "`", "ok", "`"]


def test_falcon3s_line_feed_is_an_added_token(tmp_path):
    """Its tokenizer.json has it in the byte alphabet, and llama.cpp's converter writes it as plain text."""
    tokens = [*byte_metadata()["tokenizer.ggml.tokens"][:256], "ĊĊ", "café"]
    feed, text = tokens.index("Ċ"), "a\nb\n\ncafé"
    inner = byte_tokenizer(tokens=tokens, token_type=None, merges=["Ċ Ċ"]).inner
    inner.add_tokens([tokenizers.AddedToken(each, normalized=False) for each in ("Ċ", "café")])
    inner.save(str(tmp_path / "tokenizer.json"))
    folder = tokenizer_from_folder(tmp_path)
    exported = tokenizer_keys(folder, len(tokens))
    assert exported["tokenizer.ggml.token_type"][feed] == NORMAL  # or llama.cpp would print it as it stands

    tokens[feed] = "\n"
    types = [USER_DEFINED if each in ("\n", "café") else NORMAL for each in tokens]
    converted = byte_tokenizer(pre="falcon3", tokens=tokens, token_type=types, merges=["Ċ Ċ"])
    for tokenizer in folder, converted, tokenizer_from_gguf(exported):
        assert tokenizer.encode("\n") == [feed] and tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("name", KINDS)
@given(data=st.data())
def test_quoted_text_stays_text(name, data):
    tokenizer = real_tokenizer(name)
    marks = ["<|eot_id|>", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "<s>", "</s>", "<unk>", "<", "|>"]
    pieces = st.sampled_from(marks) | st.text("aé 1\n中🦙", max_size=4)
    text = "".join(data.draw(st.lists(pieces, max_size=8)))
    assert tokenizer.decode(tokenizer.encode(tokenizer.quote(text))) == text  # a control token has no text


def test_special_tokens_count_in_raw_text_and_bos_is_not_doubled():
    tokenizer = real_tokenizer("llama-bpe")
    assert tokenizer.encode("Hi<|eot_id|>") == [128000, 13347, 128009]
    assert tokenizer.encode("<|begin_of_text|>Hi") == [128000, 13347]
    assert real_tokenizer("qwen2").encode("Hi") == [13048]


def test_the_official_2b4t_metadata_gives_the_prompt_it_was_trained_on():
    metadata = real_metadata("llama-bpe")
    del metadata["tokenizer.ggml.pre"]
    metadata["tokenizer.ggml.eos_token_id"] = 128001
    metadata["tokenizer.chat_template"] = (
        "Human: {{ messages[0].content }}\n\nBITNETAssistant: {{ eos_token }}"
    )
    assert list(repair_bitnet(metadata))
    tokenizer = tokenizer_from_gguf(metadata)
    prompt = ChatTemplate(tokenizer).render([{"role": "user", "content": " Is 12345 odd? "}])
    expected = real_tokenizer("llama-bpe").encode("User: Is 12345 odd?<|eot_id|>Assistant: ")
    assert tokenizer.encode(prompt) == expected and expected.count(128000) == 1
    assert {128001, 128009} <= tokenizer.stops


def test_a_sentence_piece_folder_whose_special_tokens_are_normalised(tmp_path):
    described = json.loads(tokenizer_from_gguf(real_metadata("llama-spm")).inner.to_str())
    del described["normalizer"]["normalizers"][0]  # ours
    described["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    for entry in described["added_tokens"]:
        entry["normalized"] = True
    inner = tokenizers.Tokenizer.from_str(json.dumps(described))
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    inner.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}}')
    tokenizer = tokenizer_from_folder(tmp_path)
    assert tokenizer.encode("Hello world</s>") == [1, 15043, 3186, 2] and tokenizer.stops == {2}
    assert tokenizer.decode(tokenizer.encode(tokenizer.quote("a </s> b"))) == "a </s> b"


def test_what_transformers_keeps_outside_tokenizer_json(tmp_path):
    from transformers import AutoTokenizer

    shutil.copy(smollm_folder() / "tokenizer.json", tmp_path)
    settings = json.loads((smollm_folder() / "tokenizer_config.json").read_bytes())
    listed = settings["added_tokens_decoder"]
    listed["49152"] = listed["2"] | {"content": "<think>", "special": False}
    listed["2"]["rstrip"] = True
    settings |= {"eos_token": "<|stop|>", "additional_special_tokens": ["<|extra|>"]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    theirs, text = AutoTokenizer.from_pretrained(tmp_path), "a<think><|im_end|> b<|extra|><|stop|>"
    ours = tokenizer_from_folder(tmp_path)
    assert ours.encode(text) == theirs.encode(text) and theirs.eos_token_id in ours.stops
    assert ours.decode(ours.encode(text)) == "a<think>b"

    theirs.chat_template = {"default": "a", "tool_use": "b"}
    theirs.save_pretrained(tmp_path / "saved")
    assert tokenizer_from_folder(tmp_path / "saved").templates == theirs.chat_template


def test_files_saved_on_windows_give_the_same_prompt(tmp_path):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    for name in "tokenizer.json", "tokenizer_config.json":
        (folder / name).write_text((smollm_folder() / name).read_text("utf-8"), "utf-8-sig", newline="\r\n")
    (folder / "chat_template.jinja").write_text(
        real_tokenizer("smollm").template, "utf-8-sig", newline="\r\n"
    )
    messages = [{"role": "user", "content": "Hi"}]
    ours, clean = tokenizer_from_folder(folder), real_tokenizer("smollm")
    assert ours.encode(ChatTemplate(ours).render(messages)) == clean.encode(
        ChatTemplate(clean).render(messages)
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": None}, "pre is missing"),
        ({"pre": "tekken"}, "'tekken'"),
        ({"model": "t5"}, "'t5'"),
        ({"merges": ["no such"]}, "damaged"),
        ({"merges": ["a b"]}, "damaged"),
        ({"merges": ["abc"]}, "damaged"),
        ({"token_type": [1]}, "1 token types"),
        ({"tokens": 7}, "damaged"),
        ({"eos_token_id": "two"}, "damaged"),
    ],
)
def test_a_tokenizer_that_cannot_be_built_is_refused_by_name(keys, message):
    with pytest.raises(ModelError, match=message):
        load_tokenizer(replace(SHAPES["tiny"](), metadata=byte_metadata(**keys)))


def test_a_damaged_tokenizer_json_is_refused(tmp_path):
    shutil.copy(smollm_folder() / "config.json", tmp_path / "tokenizer.json")
    with pytest.raises(ModelError, match="damaged"):
        load_tokenizer(replace(SHAPES["tiny"](), folder=tmp_path))


def test_half_a_surrogate_pair_is_refused():
    with pytest.raises(ArgumentError, match="character 1"):
        byte_tokenizer().encode("a\ud83e")
