"""Who is let in, what is refused, and that one request's trouble stays its own."""

import asyncio
import json
import socket
import threading
from contextlib import suppress

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.soak import TOOLS, soak
from tests.server.servers import HI, finish, serving, small_model, until
from tritwise.errors import ArgumentError
from tritwise.server.guard import Guard
from tritwise.server.host import allow_connections, bind
from tritwise.server.metrics import Metrics
from tritwise.server.protocol import ChatBody, CompletionBody
from tritwise.server.settings import Settings

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 2, "ignore_eos": True}
LONG = SHORT | {"max_tokens": 2000}


@pytest.fixture(scope="module")
def client():
    with serving(small_model(), max_body_bytes=400_000, allowed_hosts=("Box.example",)) as client:
        yield client


class Gated:
    """A model whose steps wait until they are let through."""

    def __init__(self):
        self.model, self.steps, self.permits = small_model(), [], threading.Semaphore(0)
        self._submit, self.model.engine.program.submit = self.model.engine.program.submit, self.submit

    def submit(self, step):
        self.steps.append(step)
        assert self.permits.acquire(timeout=300)
        return self._submit(step)

    def open(self):
        self.permits.release(10_000)


def schema(wanted):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": wanted}}}


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"mirostat": 2}, 400, "mirostat is not supported"),
        ({"frequency_penalty": 0.5}, 400, "repetition_penalty"),
        ({"logit_bias": {"1": 5}}, 400, "logit_bias"),
        ({"store": True}, 400, "store"),
        ({"temperature": -1}, 400, "temperature is -1"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"temperature": "1"}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"max_tokens": 2048}, 400, "context holds 2048"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, 400, "differ"),
        ({"n": 65}, 400, "64"),
        ({"stop": [""]}, 400, "stop"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, 400, "20"),
        ({"model": "gpt"}, 404, "not 'gpt'"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "robot", "content": "a"}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, 400, "content"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "messages.0.content.0.type",
        ),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "JSON"),
        ({"messages": [{"role": "user", "content": "a" * 3000}]}, 400, "context holds 2048"),
        ({"tool_choice": "required"}, 400, "no tools"),
        ({"reasoning_effort": "medium"}, 400, "no reasoning"),
        ({"reasoning_effort": "high"}, 400, "reasoning_effort"),
        (schema({"type": "array", "uniqueItems": True}), 400, "uniqueItems"),
        (schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), 400, "uniqueItems"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), 400, "cannot be enforced"),
        (schema({"$ref": "#/nowhere"}), 400, "nowhere"),
        (schema({"type": "nonsense"}) | {"tools": TOOLS, "tool_choice": "required"}, 400, "nonsense"),
        (schema({"const": "a" * 300_000}), 400, "limit is"),
        (schema({}) | {"ignore_eos": True}, 400, "ignore_eos"),
        ({"user": "a" * 400_000}, 413, "400000 bytes"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_chat_is_refused_by_name(client, fields, status, words):
    for stream in False, True:
        code, reply = client.raw(CHAT, {"messages": HI, "stream": stream} | fields)
        assert code == status and words in reply["error"]["message"], reply
        assert list(reply["error"]) == ["message", "type", "param", "code"]


@pytest.mark.parametrize(
    "body",
    [
        *({"prompt": prompt} for prompt in ("", [], [[]], [270], [-1], [1, "a"], ["a"] * 65, None)),
        {"prompt": "a", "suffix": "b"},
        {"prompt": "a", "echo": True, "logprobs": 1},
        *(b"", b"{", b"[]", b"\xff", b"[" * 100_000),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_completion_is_refused(client, body):
    status, reply = client.raw(COMPLETE, body)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")


def test_what_clients_send_by_default_is_taken(client):
    neutral = {"frequency_penalty": 0.0, "logit_bias": {}, "stop": None, "user": "me", "n": None, "top_k": -1}
    assert client.raw(COMPLETE, b"\xef\xbb\xbf" + json.dumps(SHORT | neutral).encode())[0] == 200
    with pytest.raises(openai.BadRequestError) as raised:
        client.complete("a" * 3000)
    assert raised.value.code == "context_length_exceeded"
    assert [client.raw(route)[0] for route in ("/docs", COMPLETE)] == [404, 405]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "role", "content", "function", "name"]), inner, max_size=3)
    ),
    max_leaves=6,
)
FIELDS = sorted({*ChatBody.model_fields, *CompletionBody.model_fields} - {"max_tokens"})


@settings(max_examples=200)
@given(st.booleans(), st.sampled_from(FIELDS), JSON)
def test_no_value_of_any_field_is_a_server_error(client, chat, field, value):
    body = {"messages": HI} if chat else {"prompt": "a"}
    assert client.raw(CHAT if chat else COMPLETE, body | {"max_tokens": 1, field: value})[0] in (
        200,
        400,
        404,
    )


def test_a_large_body_is_refused_unread_or_when_it_passes_the_limit(client):
    assert client.raw(COMPLETE, b"", **{"Content-Length": str(10**12)})[0] == 413
    assert client.raw(COMPLETE, iter([b" " * 100_000] * 5))[0] == 413


def test_endless_headers_are_cut_off(client):
    (connection := client.connect()).connect()
    with connection.sock as line, suppress(ConnectionError):
        line.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nX: " + b"a" * (2 << 20) + b"\r\n\r\n")
        assert line.recv(12) in (b"HTTP/1.1 400", b"HTTP/1.1 431", b"")
    assert client.raw("/health")[0] == 200


def test_there_are_files_enough_for_a_full_queue():
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
        allow_connections(settings := Settings())
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > settings.slots + settings.queue
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        *(({"Host": host}, 200) for host in ("localhost:1", "LOCALHOST", "[::1]:80", "box.example:8000")),
        *(({"Host": host}, 403) for host in ("page.example", "localhost.example", "192.0.2.1", "", "[")),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_hosts_and_origins(client, headers, status):
    response = client.begin(COMPLETE, SHORT, **headers).getresponse()
    assert response.status == status and response.getheader("Access-Control-Allow-Origin") is None
    response.close()


def test_an_api_key():
    with serving(small_model(), api_key="s3cret") as client:
        assert client.complete(max_tokens=1).choices
        for sent in {}, {"Authorization": "Bearer s3cre"}, {"Authorization": "Bearer é"}:
            assert [client.raw(route, **sent)[0] for route in ("/v1/models", "/metrics")] == [401, 401]
        assert client.raw("/health", Host="192.0.2.1")[0] == 200
        assert client.raw("/health", Host="page.example")[0] == 403


def test_other_machines_need_a_key():
    with pytest.raises(ArgumentError, match="needs an API key"):
        bind("0.0.0.0", 0, Settings())
    with pytest.raises(ArgumentError, match="API key"):
        Settings(api_key="")
    sent = []

    async def send(message):
        sent.append(message)

    scope = {
        "type": "http",
        "path": "/health",
        "headers": [(b"host", b"localhost")],
        "client": ("192.0.2.1", 1),
    }
    asyncio.run(Guard(None, Settings(), Metrics())(scope, None, send))
    assert sent[0]["status"] == 403


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(ArgumentError, match="Cannot listen"):
        bind(*other.getsockname(), Settings())


def test_a_full_queue_refuses_at_once_and_recovers():
    gate = Gated()
    with serving(gate.model, slots=1, queue=1) as client:
        first = client.begin(COMPLETE, SHORT)
        until(lambda: gate.steps)
        second = client.begin(COMPLETE, SHORT)
        until(lambda: client.metric("waiting_replies") == 1)
        with pytest.raises(openai.RateLimitError) as raised:
            client.complete()
        assert raised.value.response.headers["retry-after"] == "1"
        gate.open()
        assert finish(first)[0] == finish(second)[0] == client.raw(COMPLETE, SHORT | {"n": 2})[0] == 200
        assert client.raw(COMPLETE, SHORT | {"n": 3})[0] == 400
        assert max(len(step.segments) for step in gate.steps) == 1
        assert client.metric("generated_tokens_total") == 8


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["a", "a" * 1500], ids=["writing", "reading"])
def test_a_disconnect_frees_the_slot_within_a_step(stream, prompt):
    gate = Gated()
    with serving(gate.model, slots=1) as client:
        leaving = client.begin(COMPLETE, SHORT | {"prompt": prompt, "max_tokens": 500, "stream": stream})
        gate.permits.release()
        until(lambda: len(gate.steps) == 2)
        (request,) = gate.model.engine.scheduler.running
        leaving.close()
        until(lambda: request.finish == "cancelled")
        gate.open()
        until(lambda: client.metric("cache_pages_in_use") == client.metric("running_replies") == 0)
        assert len(gate.steps) == 2
        assert client.raw(COMPLETE, SHORT)[0] == 200


def test_a_request_that_leaves_the_queue_is_never_run():
    gate = Gated()
    with serving(gate.model, slots=1) as client:
        first = client.begin(COMPLETE, SHORT)
        until(lambda: gate.steps)
        leaving = client.begin(COMPLETE, LONG)
        until(lambda: client.metric("waiting_replies") == 1)
        leaving.close()
        until(lambda: client.metric(f'requests_total{{route="{COMPLETE}",status="499"}}'))
        gate.open()
        assert finish(first)[0] == client.raw(COMPLETE, SHORT)[0] == 200 and len(gate.steps) == 4


def test_a_body_that_never_ends_gives_up_its_place():
    with serving(small_model(), slots=1, queue=0, client_seconds=0.5) as client:
        assert client.raw(COMPLETE, b"{", **{"Content-Length": "9"})[0] == 408
        assert client.raw(COMPLETE, SHORT)[0] == 200


def test_a_failed_step_is_reported_and_the_server_goes_on(monkeypatch, caplog):
    model = small_model()
    with serving(model) as client:
        with monkeypatch.context() as patch:
            patch.setattr(model.engine.program, "submit", lambda step: {}["pri" + "vate"])
            assert client.raw(COMPLETE, SHORT)[1]["error"]["type"] == "server_error"
            with pytest.raises(openai.APIError, match="failed in a step"):
                list(client.complete(stream=True))
        assert client.raw(COMPLETE, SHORT)[0] == client.raw("/health")[0] == 200
    assert "KeyError" in caplog.text and "private" not in caplog.text


def test_a_short_soak(client):
    outcomes = asyncio.run(soak(client.url, 80, seed=0))
    assert outcomes.total() == 80 and set(outcomes) == {"answered", "dropped", "malformed"}
