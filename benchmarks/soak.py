"""Mixed requests, a tenth of them dropped midway or malformed. Any wrong answer stops the run."""

import asyncio
import json
import random
from collections import Counter

import aiohttp

CLIENTS = 12
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["ok", "size"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
FAULTS = [
    {"temperature": -1},
    {"max_tokens": 10**9},
    {"n": "two"},
    {"frequency_penalty": 1},
    {"model": "another"},
    {"no_such_field": 1},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nonsense"}}}},
]


def _request(rng: random.Random) -> tuple[str, dict]:
    text = "shared start " * rng.choice([0, 12]) + "".join(rng.choices("abc é猫\n", k=rng.randint(1, 150)))
    body = {"max_tokens": rng.randint(1, 32), "stream": rng.random() < 0.5, "n": rng.choice([1, 1, 1, 2])}
    body |= rng.choice([{}, {"temperature": 0}, {"seed": 1, "stop": ["a"]}, {"repetition_penalty": 1.2}])
    if rng.random() < 0.4:
        return "/v1/completions", body | {"prompt": text, "logprobs": rng.choice([None, 0, 3])}
    schema = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
    body |= rng.choice([{}, {"logprobs": True}, schema, {"tools": TOOLS, "tool_choice": "required"}])
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}


async def _send(session: aiohttp.ClientSession, rng: random.Random) -> str:
    (route, body), luck = _request(rng), rng.random()
    if luck < 0.05:
        whole = json.dumps(body)
        data = rng.choice([whole[: rng.randrange(len(whole))], json.dumps(body | rng.choice(FAULTS))])
        async with session.post(route, data=data) as response:
            assert response.status in (400, 404) and (await response.json())["error"]["message"], data
        return "malformed"
    if luck < 0.1:
        long = {"prompt": "a", "stream": True, "max_tokens": 1000, "ignore_eos": True}
        async with session.post("/v1/completions", json=long, raise_for_status=True) as response:
            await response.content.readline()
            response.close()
        return "dropped"
    async with session.post(route, json=body, raise_for_status=True) as response:
        lines = (await response.read()).split(b"\n\n")
    if body["stream"]:
        assert lines[-2:] == [b"data: [DONE]", b""], lines[-2:]
        lines = [line.removeprefix(b"data: ") for line in lines[:-2]]
    ended = [each["index"] for line in lines for each in json.loads(line)["choices"] if each["finish_reason"]]
    assert sorted(ended) == list(range(body["n"])), lines
    return "answered"


async def soak(url: str, count: int, seed: int) -> Counter:
    """How the requests ended. Afterwards the server must hold nothing, and have counted no failure."""
    numbers = iter(range(count))

    async def client() -> list[str]:
        return [await _send(session, random.Random(f"{seed} {number}")) for number in numbers]

    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(600)) as session:
        outcomes = await asyncio.gather(*(client() for _ in range(CLIENTS)))
        for _ in range(200):
            async with session.get("/metrics") as response:
                metrics = await response.text()
            assert 'status="5' not in metrics and 'finish_reason="error"' not in metrics, metrics
            if "tritwise_running_replies 0.0" in metrics and "tritwise_cache_pages_in_use 0.0" in metrics:
                return Counter(outcome for own in outcomes for outcome in own)
            await asyncio.sleep(0.05)
    raise AssertionError(f"The server did not become idle:\n{metrics}")
