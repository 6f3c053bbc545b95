"""Tokenizers from folders and from memory, against what the converted file makes of the same text."""

from pydoc_data.topics import topics

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

import tritwise as tw
from tests.runtime.published import smollm_folder
from tests.support.models import random_model
from tests.text.vocabularies import CHATML, real_tokenizer
from tritwise.export.vocabulary import stock_splitting, tokenizer_keys
from tritwise.text.gguf import tokenizer_from_gguf

TEXT = topics["for"] + " Déjà vu, 12345 times: 东京! 🙂"
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)


def trained(splitter, normalizer=None):
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder, inner.normalizer = splitter, decoders.ByteLevel(), normalizer
    settings = {"initial_alphabet": BYTES.alphabet(), "special_tokens": ["<|im_start|>", "<|im_end|>"]}
    inner.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=290, show_progress=False, **settings))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|im_end|>", chat_template=CHATML
    )


def test_a_published_tokenizer():
    theirs = transformers.AutoTokenizer.from_pretrained(smollm_folder())
    ours = tokenizer_from_gguf(keys := tokenizer_keys(real_tokenizer("smollm"), 49200))
    assert keys["tokenizer.ggml.pre"] == "smollm" and ours.template == theirs.chat_template
    assert ours.encode(f"<|im_start|>{TEXT}") == theirs.encode(f"<|im_start|>{TEXT}")
    assert ours.stops == real_tokenizer("smollm").stops


@pytest.mark.parametrize(
    ("name", "pre"), [("llama-bpe", "llama-bpe"), ("qwen2", "qwen2"), ("llama-spm", "default")]
)
def test_each_family_of_tokenizer(name, pre):
    before = real_tokenizer(name)
    after = tokenizer_from_gguf(keys := tokenizer_keys(before, before.inner.get_vocab_size()))
    assert keys["tokenizer.ggml.pre"] == pre and after.stops == before.stops
    assert after.encode(TEXT) == before.encode(TEXT) and after.decode(after.encode(TEXT)) == TEXT


def test_from_memory_with_template_and_sampling(tmp_path):
    model, tokenizer = random_model("llama", "ternary", eos_token_id=1), trained(BYTES)
    model.generation_config.update(do_sample=True, temperature=0.25, top_k=7)
    loaded = tw.load(tw.convert(model, tmp_path / "a.gguf", tokenizer=tokenizer).path, "reference")
    assert loaded.tokenize(TEXT) == tokenizer.encode(TEXT) and loaded.tokenizer.template == CHATML
    assert loaded.tokenizer.stops == {1} and (loaded.defaults.temperature, loaded.defaults.top_k) == (0.25, 7)

    model.save_pretrained(tmp_path / "saved")
    assert (
        "no tokenizer" in tw.convert(model.from_pretrained(tmp_path / "saved"), tmp_path / "b.gguf").notes[0]
    )
    tokenizer.save_pretrained(tmp_path / "saved")
    tw.convert(model.from_pretrained(tmp_path / "saved"), tmp_path / "c.gguf")
    assert tw.load(tmp_path / "c.gguf", "reference").tokenize(TEXT) == tokenizer.encode(TEXT)


def test_falcons_splitting_gets_the_name_that_llama_cpp_knows(tmp_path):
    steps = [pre_tokenizers.Punctuation("contiguous"), BYTES, pre_tokenizers.Digits(individual_digits=True)]
    tokenizer = trained(pre_tokenizers.Sequence(steps))
    tw.convert(random_model("llama", "ternary"), tmp_path / "a.gguf", tokenizer=tokenizer)
    loaded = tw.load(tmp_path / "a.gguf", "reference")
    assert loaded.checkpoint.metadata["tokenizer.ggml.pre"] == "falcon" and loaded.config.rule == "float"
    assert loaded.tokenize(TEXT) == tokenizer.encode(TEXT)
    assert not stock_splitting({"tokenizer.ggml.pre": "falcon_e", "tokenizer.ggml.merges": ["1 2"]})


def test_tokenizers_that_gguf_cannot_describe_are_refused(tmp_path):
    others = [
        trained(BYTES, normalizers.Lowercase()),
        trained(pre_tokenizers.ByteLevel(add_prefix_space=True)),
    ]
    for tokenizer in others:
        with pytest.raises(tw.ModelError, match="no name for"):
            tw.convert(random_model("llama"), tmp_path / "a.gguf", tokenizer=tokenizer)
    with pytest.raises(tw.ModelError, match="only 100 rows"):
        tw.convert(random_model("llama", vocab_size=100), tmp_path / "a.gguf", tokenizer=trained(BYTES))
