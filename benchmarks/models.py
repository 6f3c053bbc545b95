"""Whole models with random weights: `tritwise bench` in turn with the `llama-bench` of each peer.

    python -m benchmarks.models --device cpu -t 2 --peer LLAMA_BENCH --peer IK_LLAMA_BENCH --out rows.jsonl

A peer runs in its fastest type for the shape and with each setting that may matter, and its best counts.
To fix its settings instead, give them with its path: --peer "bin/llama-bench -fa on".
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median

import tritwise as tw
from benchmarks.harness import Report
from benchmarks.model_files import model_file
from tritwise.checkpoints import open_checkpoint
from tritwise.cli.model_bench import measure
from tritwise.models.decoder import record

# Shape, then the type of file for tritwise, llama.cpp on a CPU, llama.cpp on a GPU, and ik_llama.cpp
MODELS = {
    "1.7b-1bit": ("bonsai-1.7b", "q1_0", "q1_0", "q1_0", "q1_0"),
    "1.7b-ternary": ("bonsai-1.7b", "q2_0", "tq2_0", "q2_0", "iq2_bn"),
    "8b-1bit": ("bonsai-8b", "q1_0", "q1_0", "q1_0", "q1_0"),
    "8b-ternary": ("bonsai-8b", "q2_0", "tq2_0", "q2_0", "iq2_bn"),
    "2b4t": ("bitnet-2b4t", "i2_s", "tq2_0", "q2_0", "iq2_bn"),
    "bonsai2-2b": ("bonsai2-2b", "pq2_0", "tq2_0", "q2_0", "iq2_bn"),  # only ours is rotated
    "bonsai2-27b": ("bonsai2-27b", "pq2_0", "tq2_0", "q2_0", "iq2_bn"),
    "tiny": ("tiny", "q1_0", "q1_0", "q1_0", "q1_0"),  # for trying the benchmark out
}
TESTS = ("decode", "prompt", "deep", "short", "long", "generate", "busy", "startup", "memory")
PROMPT, TOKENS = 512, 128
SHORT_PROMPT, LONG_PROMPT = 3, 16_000
TRITWISE = [sys.executable, "-m", "tritwise.cli"]


def output_of(command: list) -> str:
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


class Ours:
    name = "tritwise"

    def __init__(self, args: argparse.Namespace):
        self.args, self.where = args, ["--device", args.device, "-t", str(args.threads)]

    def file(self, model: str, layers: int | None = None) -> Path:
        return model_file(self.args.folder, *MODELS[model][:2], layers, rotated=True)

    def rate(self, file: Path, prompt: int, tokens: int, depth: int, logits: str = "all") -> float:
        sizes = ["-p", prompt, "-n", tokens, "-d", depth, "-r", self.args.repeats]
        result = json.loads(
            output_of([*TRITWISE, "bench", file, *sizes, "--logits", logits, "--json", *self.where])
        )
        return result["prompt_tps" if prompt else "decode_tps"]

    def run(self, file: Path, prompt: str, tokens: int) -> subprocess.Popen:
        command = [*TRITWISE, "run", str(file), prompt, "-n", str(tokens), "--seed", "0", *self.where]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def startup(self, file: Path) -> float:
        started = time.perf_counter()
        with self.run(file, "a b c d e f g h", 1) as process:
            process.stdout.read(1)
            seconds = time.perf_counter() - started
            process.stdout.read()
        assert process.returncode == 0
        return seconds

    def peak_megabytes(self, file: Path) -> float:
        """The high-water mark of resident memory, which only Linux shows to another process."""
        peak = 0
        with self.run(file, " a" * PROMPT, TOKENS) as process:
            while process.poll() is None:
                with suppress(IndexError, OSError):
                    peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
                time.sleep(0.02)
        assert process.returncode == 0 and peak
        return peak * 1024 / 1e6


class Peer:
    def __init__(self, command: str, args: argparse.Namespace):
        self.program, *settings = shlex.split(command)
        usage = subprocess.run([self.program, "--help"], capture_output=True, text=True).stdout
        self.args, self.ik, self.gpu = args, "--run-time-repack" in usage, args.device != "cpu"
        self.name = " ".join(["ik_llama.cpp" if self.ik else "llama.cpp", *settings])
        self.where = ["-t", args.threads, "-ngl", 99 if self.gpu else 0]
        tried = ["-rtr", "1", "-fa", "0,1"] if self.ik and not self.gpu else ["-fa", "0,1"]
        self.settings = settings or tried

    def file(self, model: str, layers: int | None = None) -> Path:
        shape, _, on_cpu, on_gpu, for_ik = MODELS[model]
        kind = on_gpu if self.gpu else for_ik if self.ik else on_cpu
        return model_file(self.args.folder, shape, kind, layers)

    def rate(self, file: Path, prompt: int, tokens: int, depth: int) -> float:
        sizes = ["-p", prompt, "-n", tokens]
        if depth:
            sizes = ["-p", 0, "-n", 0, "-gp", f"{depth},{tokens}"] if self.ik else [*sizes, "-d", depth]
        command = [self.program, "-m", file, *sizes, "-r", self.args.repeats, *self.where, *self.settings]
        text = output_of([*command, "-o", "json"])
        return max(median(test["samples_ts"]) for test in json.loads(text[text.index("[\n") :]))

    def startup(self, file: Path) -> float:
        cold = ["-w", 0] if self.ik else ["--no-warmup"]
        started = time.perf_counter()
        output_of([self.program, "-m", file, "-p", 8, "-n", 0, "-r", 1, *cold, *self.where])
        return time.perf_counter() - started


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def beside_busy(run: Callable[[], float]) -> float:
    with busy_processes(2):
        return run()


def generate_rivals(file: Path, args: argparse.Namespace) -> dict[str, Callable[[], float]]:
    """`generate` with the model's own sampling, tokenising and detokenising, against the benchmark's loop."""
    model = tw.load(file, args.device)

    def generate() -> float:
        rates = []
        for _ in range(1 + args.repeats):
            started = time.perf_counter()
            reply = model.generate("a", TOKENS, ignore_eos=True)
            rates.append(len(reply.tokens) / (time.perf_counter() - started))
        return median(rates[1:])

    return {
        "tritwise": generate,
        "bench": lambda: measure(model, 0, TOKENS, 0, args.repeats, "all")["decode_tps"],
    }


def memory_allowance(file: Path) -> float:
    """1.2 times the weights, plus the cache in use, plus 400 MB."""
    checkpoint = open_checkpoint(file)
    cache = (PROMPT + TOKENS) * record(checkpoint).cache_bytes_per_token
    return (1.2 * sum(tensor.nbytes for tensor in checkpoint.tensors.values()) + cache) / 1e6 + 400


def few_layers(model: str) -> int:
    """Enough to have some of each kind."""
    return 4 if model.startswith("bonsai2") else 2


def rivals_for(test: str, model: str, ours: Ours, peers: list[Peer]) -> dict[str, Callable[[], float]]:
    layers = few_layers(model) if test == "long" else None  # a whole model takes the peers many minutes
    files = {program: program.file(model, layers) for program in (ours, *peers)}
    file, args = files[ours], ours.args
    if test == "generate":
        return generate_rivals(file, args)
    if test == "memory":
        return {"tritwise": partial(ours.peak_megabytes, file), "allowance": partial(memory_allowance, file)}
    if test == "startup":
        return {program.name: partial(program.startup, path) for program, path in files.items()}
    prompt = {"prompt": PROMPT, "short": SHORT_PROMPT, "long": LONG_PROMPT}.get(test, 0)
    sizes = prompt, 0 if prompt else TOKENS, args.depth if test == "deep" else 0
    rivals = {program.name: partial(program.rate, path, *sizes) for program, path in files.items()}
    if test == "busy":
        return {name: partial(beside_busy, run) for name, run in rivals.items()} | {
            "idle": rivals["tritwise"]
        }
    if test == "decode" and model == "2b4t":  # its 16-bit head is where a shortcut pays
        rivals |= {f"tritwise {how}": partial(ours.rate, file, *sizes, how) for how in ("greedy", "top-k")}
    return rivals


def alternate(rivals: dict[str, Callable[[], float]], rounds: int) -> dict:
    """Each rival's median, and each of ours over each of the others."""
    samples = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, run in rivals.items():
            samples[name].append(round(run(), 3))
    medians = {name: median(values) for name, values in samples.items()}
    ours = [name for name in rivals if name.startswith("tritwise")]
    ratios = {f"{a} / {b}": round(medians[a] / medians[b], 2) for a in ours for b in rivals if b not in ours}
    return {"medians": medians, "ratios": ratios, "samples": samples}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("-t", "--threads", type=int, default=tw.get_threads())
    parser.add_argument("--peer", action="append", default=[], help="a llama-bench program; may be repeated")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)[:-2])
    parser.add_argument("--tests", nargs="*", choices=TESTS, default=TESTS[:3])
    parser.add_argument("--rounds", type=int, default=3, help="turns that each program gets")
    parser.add_argument("--repeats", type=int, default=3, help="timings within one turn")
    parser.add_argument("--depth", type=int, default=4096, help="tokens of context in the test `deep`")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()) / "tritwise-models")
    parser.add_argument("--no-check", action="store_true", help="skip `tritwise check` on a few layers")
    parser.add_argument("--out", type=Path, help="save the rows here too")
    args = parser.parse_args()

    tw.set_threads(args.threads)
    ours, peers = Ours(args), [Peer(command, args) for command in args.peer]
    if len({peer.name for peer in peers}) < len(peers):
        for peer in peers:
            peer.name += f" ({peer.program})"
    report = Report(
        args.device, threads=args.threads, rounds=args.rounds, repeats=args.repeats, depth=args.depth
    )
    for model in args.models:
        if not args.no_check:
            output_of([*TRITWISE, "check", ours.file(model, few_layers(model)), "--device", args.device])
        for test in args.tests:
            unit = {"startup": "s", "memory": "MB"}.get(test, "tokens/s")
            row = {"model": model, "test": test, "unit": unit}
            report.rows.append(row | alternate(rivals_for(test, model, ours, peers), args.rounds))
            print(json.dumps(report.rows[-1]), flush=True)
            if args.out:
                report.save(args.out)


if __name__ == "__main__":
    main()
