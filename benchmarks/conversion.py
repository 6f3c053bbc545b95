"""`tritwise convert` against llama-quantize, as whole processes: time and peak memory. For Linux.

python -m benchmarks.conversion --peer LLAMA_CPP/build/bin/llama-quantize --folder MODELS --out rows.jsonl
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import tritwise as tw
from benchmarks.harness import Report
from benchmarks.model_files import model_file
from tritwise.checkpoints import open_checkpoint

PAIRS = [("f16", "tq2_0"), ("tq2_0", "q2_0")]
# A child's peak counts its parent's size at the fork, so a small process stands between.
MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run(command, output, peaks, name):
    output.unlink(missing_ok=True)
    done = subprocess.run([sys.executable, "-S", "-c", MEASURED, *command], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-2000:])
    peaks[name] = round(int(done.stdout) * 1024 / 1e6)


def check(source, output):
    before, after = (open_checkpoint(path).tensors["blk.0.ffn_up.weight"].read() for path in (source, output))
    if not np.array_equal(before.dequantize(), after.dequantize()):
        raise SystemExit(f"{output.name} has other weights than its source: a wrong answer has no speed")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", required=True)
    parser.add_argument("--folder", type=Path, required=True, help="for the random models")
    parser.add_argument("--shape", default="bonsai-1.7b")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out")
    options = parser.parse_args()
    report, model = Report("cpu"), model_file(options.folder, options.shape, "tq2_0")
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        ours, theirs = Path(temporary, "ours.gguf"), Path(temporary, "theirs.gguf")
        sources = {kind: tw.convert(model, Path(temporary, kind), kind).path for kind in dict(PAIRS)}
        for stored, kind in PAIRS:
            source, peaks = sources[stored], {}
            mine = [sys.executable, "-m", "tritwise.cli", "convert", source, ours, "--type", kind]
            peer = [options.peer, "--pure", "--allow-requantize", source, theirs, kind, str(tw.get_threads())]
            rivals = {
                "tritwise": partial(run, mine, ours, peaks, "tritwise"),
                "llama-quantize": partial(run, peer, theirs, peaks, "llama-quantize"),
            }
            labels = {"model": options.shape, "from": stored, "to": kind, "megabytes": peaks}
            report.time(labels, rivals, rounds=options.rounds)
            check(source, ours)
            check(source, theirs)
    if options.out:
        report.save(options.out)


if __name__ == "__main__":
    main()
