"""The official client against `tritwise serve`, which runs SmolLM2-135M-Instruct."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Literal

import openai
import pydantic
import pytest

import tritwise as tw
from tests.runtime.published import smollm_folder
from tests.server.servers import Client, until
from tests.support.docs import ROOT, run_examples
from tritwise.runtime.scoring import log_softmax

QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
COUNTING = "1, 2, 3, 4,"


@contextmanager
def served(log):
    command = [sys.executable, "-m", "tritwise.cli", "serve", smollm_folder(), "--name", "smol"]
    with log.open("w") as file:
        process = subprocess.Popen([*command, "--port", "0", "--device", "cpu", "-t", "1"], stderr=file)
    try:
        until(lambda: "/v1\n" in log.read_text() or process.poll() is not None)
        assert " at http://127.0.0.1:" in log.read_text()
        yield process, Client(log.read_text().split(" at ")[-1].split("/v1")[0])
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with served(tmp_path_factory.mktemp("server") / "log") as (_, client):
        yield client


@pytest.fixture(scope="module")
def model():
    return tw.load(smollm_folder(), "cpu")


def test_models_and_health(client):
    assert client.name == client.openai.models.retrieve("smol").id == "smol"
    assert client.raw("/health") == (200, {"status": "ok"})
    with pytest.raises(openai.NotFoundError, match="smol"):
        client.openai.models.retrieve("another/model")


def test_chat_whole_and_streamed_is_the_librarys_reply(client, model):
    expected = model.chat(QUESTION, temperature=0)
    whole = client.chat(QUESTION, temperature=0)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "stop")
    assert "Paris" in expected
    counts = (expected.prompt_tokens, len(expected.tokens), expected.prompt_tokens + len(expected.tokens))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == counts

    *chunks, last = client.chat(QUESTION, temperature=0, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], counts[2])
    assert last.usage.prompt_tokens_details.cached_tokens > 0


def test_completions_stop_and_run_out(client):
    choice = client.complete(COUNTING, temperature=0, stop=[", 7"], echo=True).choices[0]
    assert (choice.text, choice.finish_reason) == (COUNTING + " 5, 6", "stop")
    chunks = client.complete(COUNTING, temperature=0, stop=", 7", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 5, 6"
    choice = client.complete(COUNTING, temperature=0, max_tokens=3).choices[0]
    assert (choice.text, choice.finish_reason) == (" 5,", "length")


def test_a_seed_gives_one_reply_alone_and_among_others(client, model):
    def reply(seed):
        return client.complete("Once upon a time", seed=seed, temperature=1, max_tokens=8).choices[0].text

    alone = reply(1)
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(reply, range(6)))
    assert alone == together[1] == model.generate("Once upon a time", 8, seed=1, temperature=1)
    assert len(set(together)) > 2


def test_log_probabilities_are_those_of_the_logits(client, model):
    prompt, _ = model.chat_prompt(QUESTION, None, None)
    reply = model.chat(QUESTION, 4, temperature=0)
    expected = log_softmax(model.logits(prompt + reply.tokens[:-1])[-4:])
    for count in 0, 3:
        choice = client.chat(
            QUESTION, temperature=0, max_tokens=4, logprobs=True, top_logprobs=count
        ).choices[0]
        assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == reply
        for entry, row in zip(choice.logprobs.content, expected, strict=True):
            assert entry.logprob == pytest.approx(row.max(), abs=0.01)
            top = sorted(row, reverse=True)[:count]
            assert [each.logprob for each in entry.top_logprobs] == pytest.approx(top, abs=0.01)

    legacy = client.complete(prompt, temperature=0, max_tokens=4, logprobs=2).choices[0].logprobs
    assert legacy.token_logprobs == pytest.approx(expected.max(1), abs=0.01)
    assert [
        reply[at:][: len(token)] for at, token in zip(legacy.text_offset, legacy.tokens, strict=True)
    ] == legacy.tokens
    assert [len(top) for top in legacy.top_logprobs] == [2] * 4


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    continent: Literal["Europe", "Asia"]
    is_capital: bool


def test_a_reply_follows_its_schema(client):
    reply = client.openai.chat.completions.parse(
        model="smol", messages=QUESTION, response_format=City, temperature=0
    )
    assert isinstance(message := reply.choices[0].message.parsed, City) and message.name
    again = client.chat([*QUESTION, reply.choices[0].message, *QUESTION], max_tokens=1)
    assert again.usage.prompt_tokens > reply.usage.total_tokens


def test_a_tool_is_called_and_its_result_goes_back(client):
    ask = {
        "messages": QUESTION,
        "tools": [openai.pydantic_function_tool(City, name="look_up")],
        "temperature": 0,
    }
    chosen = {"type": "function", "function": {"name": "look_up"}}
    with client.openai.chat.completions.stream(model="smol", tool_choice=chosen, **ask) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and City(**json.loads(call.function.arguments))

    result = {"role": "tool", "tool_call_id": call.id, "content": "Paris"}
    after = client.chat(**ask | {"messages": [*QUESTION, choice.message, result]}, max_tokens=4)
    assert after.choices[0].message.content


def test_the_manuals_examples(client, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    changes = {"http://127.0.0.1:8000": client.url, "bonsai-1.7b": "smol"}
    assert run_examples(ROOT / "docs" / "serving.md", changes, only="client") == 2
    assert capsys.readouterr().out.endswith(('{"blue": true}\n', '{"blue": false}\n'))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to send")
def test_sigterm_drains_and_the_log_holds_no_prompt(tmp_path):
    with served(tmp_path / "log") as (process, client):
        assert client.raw("/v1/completions?secret", {"prompt": ["secret", 1]})[0] == 400
        assert client.raw("/secret")[0] == 404
        usage = {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
        chunks = client.complete("A secret", max_tokens=30, stream=True, **usage)
        next(chunks)
        process.send_signal(signal.SIGTERM)
        assert list(chunks)[-1].usage.completion_tokens == 30
        assert process.wait() == 0
        with pytest.raises(ConnectionRefusedError):
            client.raw("/health")
    log = (tmp_path / "log").read_text()
    assert "/v1/completions 200" in log and "secret" not in log and "Traceback" not in log
