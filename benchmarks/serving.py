"""`tritwise serve` in turn with `llama-server`, on loopback, with random weights.

    python -m benchmarks.serving --device cpu -t 2 --clients 8 --peer LLAMA_SERVER --out rows.jsonl

In `many`, each client streams completions of its own random prompts, and the rate is all the tokens written
over the time until the last client is done. `one` compares one such client with `model.generate`. `soak`
sends mixed requests to a tiny model. Settings of a peer go with its path: --peer "bin/llama-server -fa on".
"""

import argparse
import asyncio
import json
import random
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import cycle
from pathlib import Path
from statistics import median

import aiohttp
import psutil

import tritwise as tw
from benchmarks.harness import Report
from benchmarks.model_files import model_file
from benchmarks.models import MODELS, TRITWISE
from benchmarks.soak import soak

PROMPT, TOKENS = 256, 128
SAMPLING = {"temperature": 0.5, "top_k": 20, "top_p": 0.85, "min_p": 0.0, "seed": 0, "ignore_eos": True}
GPU_WARM_UPS = 2  # rounds, in which kernels are compiled and graphs captured
PATIENCE = 600  # seconds for a server to start, and for a reply

rng = random.Random(0)
openings = cycle(range(1, 500))  # a server has run token 0 to warm up


class Server:
    """It starts at once and is waited for when first needed, so that several load side by side."""

    def __init__(self, command: list) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        words = [*map(str, command), "--host", "127.0.0.1", "--port", str(self.port)]
        self.process = subprocess.Popen(words, stdout=self.log, stderr=self.log)

    @cached_property
    def url(self) -> str:
        url, deadline = f"http://127.0.0.1:{self.port}", time.monotonic() + PATIENCE
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), direct.open(f"{url}/health", timeout=PATIENCE):
                return url
            time.sleep(0.05)
        raise SystemExit(f"{self.process.args[0]} did not start.")

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        with self.log:
            if failure:
                self.log.seek(0)
                print(self.process.args, self.log.read()[-1500:].decode(errors="replace"), file=sys.stderr)


def ours(file: Path, slots: int, args: argparse.Namespace) -> list:
    return [*TRITWISE, "serve", file, "--slots", slots, "--device", args.device, "-t", args.threads]


def peer(command: str, model: str, args: argparse.Namespace) -> list:
    """No two prompts share a start, so the peer is spared the cost of saving them."""
    shape, _, on_cpu, on_gpu, _ = MODELS[model]
    gpu = args.device != "cpu"
    program, *settings = shlex.split(command)
    file = model_file(args.folder, shape, on_gpu if gpu else on_cpu)
    sizes = ["-np", args.clients, "-c", 512 * args.clients, "--cache-ram", 0]
    return [program, "-m", file, *sizes, "-t", args.threads, "-ngl", 99 if gpu else 0, *settings]


def fresh_prompt(length: int = PROMPT) -> list[int]:
    """Its first token is new too, so that no part of it is in a cache."""
    return [next(openings), *(rng.randrange(256, 500) for _ in range(length - 1))]


async def complete(session: aiohttp.ClientSession, prompt: list[int], tokens: int) -> tuple[float, str]:
    """Seconds to the first token, and the text."""
    body = {"prompt": prompt, "max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}}
    started = time.perf_counter()
    async with session.post("/v1/completions", json=body | SAMPLING, raise_for_status=True) as response:
        data = await response.content.readline()
        first = time.perf_counter() - started
        data += await response.content.read()
    chunks = [json.loads(line[6:]) for line in data.splitlines() if line.startswith(b"data: {")]
    usage = chunks[-1].get("usage") or {}
    if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), tokens):
        raise SystemExit(f"A reply has the wrong length: {chunks[-1]}")
    return first, "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])


async def load(url: str, prompts: list[list[list[int]]], tokens: int = TOKENS) -> dict:
    """One client for each list of prompts, which it sends one after another."""

    async def client(own: list[list[int]]) -> list[tuple[float, str]]:
        return [await complete(session, prompt, tokens) for prompt in own]

    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(PATIENCE)) as session:
        started = time.perf_counter()
        replies = [reply for own in await asyncio.gather(*map(client, prompts)) for reply in own]
        seconds = time.perf_counter() - started
    firsts, texts = zip(*replies, strict=True)
    return {"tokens_per_s": len(replies) * tokens / seconds, "first_token_s": median(firsts), "texts": texts}


def summary(samples: dict[str, list[dict]]) -> dict:
    """For each measure, each rival's samples and their median, and ours over each other's."""
    row = {}
    for measure in "tokens_per_s", "first_token_s":
        values = {name: [round(run[measure], 4) for run in runs] for name, runs in samples.items()}
        medians = {name: median(each) for name, each in values.items()}
        ratios = {name: round(medians["tritwise"] / each, 2) for name, each in list(medians.items())[1:]}
        row[measure] = {"medians": medians, "tritwise_over": ratios, "samples": values}
    return row


def many(servers: dict[str, Server], args: argparse.Namespace) -> dict:
    def run(server: Server, length: int = PROMPT, tokens: int = TOKENS, each: int = args.requests) -> dict:
        prompts = [[fresh_prompt(length) for _ in range(each)] for _ in range(args.clients)]
        return asyncio.run(load(server.url, prompts, tokens))

    for server in servers.values():
        for _ in range(1 if args.device == "cpu" else GPU_WARM_UPS):
            run(server, 16, 2, 1) if args.device == "cpu" else run(server)
    samples = {name: [] for name in servers}
    for _ in range(args.rounds):
        for name, server in servers.items():
            samples[name].append(run(server))
    return {"clients": args.clients, "requests_each": args.requests, **summary(samples)}


def one(server: Server, model: "tw.Model", args: argparse.Namespace) -> dict:
    def in_process(prompt: list[int], tokens: int) -> dict:
        started = time.perf_counter()
        with model.stream(prompt, tokens, **SAMPLING) as stream:
            text = next(stream, "")
            first = time.perf_counter() - started
            text += "".join(stream)
        seconds = time.perf_counter() - started
        return {"tokens_per_s": tokens / seconds, "first_token_s": first, "texts": (text,)}

    samples = {"tritwise": [], "in process": []}
    warm_up = (PROMPT, 2 if args.device == "cpu" else TOKENS)
    for length, tokens in [warm_up] + [(PROMPT, TOKENS)] * args.single_rounds:
        prompt = fresh_prompt(length)
        samples["tritwise"].append(asyncio.run(load(server.url, [[prompt]], tokens)))
        samples["in process"].append(in_process(prompt, tokens))
    same = [served["texts"] == direct["texts"] for served, direct in zip(*samples.values(), strict=True)]
    return {"clients": 1, "same_text": same, **summary({name: runs[1:] for name, runs in samples.items()})}


def compared(name: str, args: argparse.Namespace) -> Iterator[tuple[str, dict]]:
    file = model_file(args.folder, *MODELS[name][:2], rotated=True)
    with ExitStack() as stack:
        servers = {"tritwise": stack.enter_context(Server(ours(file, args.clients, args)))}
        for command in args.peer if "many" in args.tests else ():
            label = " ".join(["llama-server", *shlex.split(command)[1:]])
            servers[label] = stack.enter_context(Server(peer(command, name, args)))
        model = tw.load(file, args.device) if "one" in args.tests else None
        for server in servers.values():  # nothing is timed while one is still loading
            assert server.url
        if model:
            yield "one", one(servers["tritwise"], model, args)
        if "many" in args.tests:
            yield "many", many(servers, args)


def soaked(args: argparse.Namespace) -> dict:
    """Resident memory before the requests and after each tenth. As many others first fill the cache."""
    template = args.folder / "plain.jinja"
    command = [*ours(model_file(args.folder, "tiny", "q1_0"), 8, args), "--chat-template", template]
    template.write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:")
    with Server(command) as server:
        asyncio.run(soak(server.url, args.soak, seed=10))
        outcomes, memory = Counter(), psutil.Process(server.process.pid).memory_info
        megabytes = [round(memory().rss / 1e6, 1)]
        for part in range(10):
            outcomes += asyncio.run(soak(server.url, args.soak // 10, seed=part))
            megabytes.append(round(memory().rss / 1e6, 1))
    return {"outcomes": dict(outcomes), "resident_mb": megabytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("-t", "--threads", type=int, default=tw.get_threads())
    parser.add_argument("--peer", action="append", default=[], help="a llama-server; may be repeated")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["1.7b-1bit", "1.7b-ternary"])
    parser.add_argument("--tests", nargs="+", choices=["many", "one", "soak"], default=["many", "one"])
    parser.add_argument("--clients", type=int, default=8, help="and as many slots")
    parser.add_argument("--requests", type=int, default=1, help="from each client in a round")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each server gets in `many`")
    parser.add_argument("--single-rounds", type=int, default=5, help="and in `one`")
    parser.add_argument("--soak", type=int, default=2000, help="requests in `soak`")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()) / "tritwise-models")
    parser.add_argument("--out", type=Path, help="save the rows here too")
    args = parser.parse_args()

    tw.set_threads(args.threads)
    report = Report(args.device, threads=args.threads, prompt=PROMPT, tokens=TOKENS)

    def record(model: str, test: str, figures: dict) -> None:
        report.rows.append({"model": model, "test": test, **figures})
        print(json.dumps(report.rows[-1]), flush=True)
        if args.out:
            report.save(args.out)

    for model in args.models if {"many", "one"} & set(args.tests) else ():
        for test, figures in compared(model, args):
            record(model, test, figures)
    if "soak" in args.tests:
        record("tiny", "soak", soaked(args))
    if not all(same for row in report.rows for same in row.get("same_text", ())):
        raise SystemExit("The server's text differs from that of model.stream.")


if __name__ == "__main__":
    main()
