import json
import os
import signal
import subprocess
import sys

import pytest

import tritwise as tw
from benchmarks.model_files import model_file
from tritwise.backends import get_backend
from tritwise.cli.app import run_command
from tritwise.cli.model_bench import bench_model
from tritwise.cli.model_check import check_model
from tritwise.cli.output import printable

COMMAND = [sys.executable, "-m", "tritwise.cli"]
ON_CPU = ["--device", "cpu"]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return str(model_file(tmp_path_factory.mktemp("cli") / "mes [modèles]", "tiny", "q2_0"))


@pytest.fixture(scope="module")
def model(file):
    return tw.load(file, "cpu")


@pytest.fixture
def tritwise(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exited:
            run_command(list(map(str, arguments)))
        return exited.value.code, *capsys.readouterr()

    return run


def test_help_loads_no_toolchain():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "perplexity" in done.stdout and "typer" in imported
    assert not imported & {"numba", "torch", "wgpu", "tokenizers", "huggingface_hub", "jinja2"}


def test_run_prints_the_reply_alone(tritwise, file, model):
    sampling = ["--seed", 1, "--temperature", 1.5, "--top-k", 9, "--repetition-penalty", 1.2]
    code, out, err = tritwise("run", file, "a b", "-n", 9, "--stats", *sampling, *ON_CPU)
    expected = model.generate("a b", 9, seed=1, temperature=1.5, top_k=9, repetition_penalty=1.2)
    assert (code, out) == (0, expected + "\n") and "reply: 9 tokens" in err


def test_run_reads_a_piped_prompt(file, model):
    command = [*COMMAND, "run", file, "-n", "5", "--temperature", "0", *ON_CPU]
    done = subprocess.run(command, input="é\r\nb\r\n".encode("utf-8-sig"), capture_output=True, check=True)
    assert done.stdout.decode().splitlines() == (model.generate("é\nb", 5, temperature=0) + "\n").splitlines()


def test_run_does_not_wait_for_the_end_of_too_long_a_pipe(file, model):
    command = [*COMMAND, "run", file, *ON_CPU]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(b"a" * (model.max_characters + 1))
        process.stdin.flush()
        assert b"but the context holds 2048" in process.stderr.read() and process.wait() == 1


def test_piped_output_is_utf8_whatever_the_code_page(file, model):
    command = [*COMMAND, "run", file, "a", "-n", "40", "--seed", "1", *ON_CPU]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    expected = model.generate("a", 40, seed=1)
    assert not expected.isascii() and done.stdout.decode().splitlines() == f"{expected}\n".splitlines()


def test_perplexity_of_a_file_as_windows_saves_it(tritwise, file, model, tmp_path):
    text = "première ligne\nsecond line\n" * 3
    (tmp_path / "text.txt").write_text(text, "utf-8-sig", newline="\r\n")
    code, out, _ = tritwise("perplexity", file, tmp_path / "text.txt", "--json", *ON_CPU)
    assert code == 0 and json.loads(out)["perplexity"] == pytest.approx(model.perplexity(text))


def test_inspect(tritwise, file):
    facts = json.loads(tritwise("inspect", file, "--json", "--tensors")[1])
    assert (facts["family"], facts["layers"], facts["tied_head"], facts["chat_template"]) == (
        "llama",
        2,
        True,
        False,
    )
    assert facts["tensors"]["blk.1.ffn_down.weight"]["shape"] == [256, 512]
    assert "[modèles]" in "".join(tritwise("inspect", file)[1].split())


def test_errors_are_one_line(tritwise, file, tmp_path):
    (page := tmp_path / "page.gguf").write_text("<!DOCTYPE html><html></html>")
    (wide := tmp_path / "wide.txt").write_text("text", "utf-16")
    for arguments, message in [
        (["run", tmp_path / "missing.gguf", "Hi"], "missing.gguf"),
        (["inspect", page], "page.gguf"),
        (["run", file, "Hi", "--device", "abacus"], "abacus"),
        (["run", file, "Hi", "--top-p", 2], "top_p"),
        (["run", file, "Hi", "--system", "Be brief", *ON_CPU], "chat template"),
        (["run", file, "!" * 3000, *ON_CPU], "3000 tokens, but the context holds 2048"),
        (["chat", file, *ON_CPU], "no chat template"),
        (["perplexity", file, tmp_path / "missing.txt"], "missing.txt"),
        (["perplexity", file, wide], "UTF-8"),
    ]:
        code, out, err = tritwise(*arguments)
        assert (code, out, err.count("\n")) == (1, "", 1) and err.startswith("error: ") and message in err


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("moment", ["numpy", "typer", "numba", "huggingface_hub"])
def test_ctrl_c_ends_a_command_quietly_even_in_a_finaliser(file, moment):
    script = f"""
import signal, sys
class Finaliser:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(lambda event, args: event == "import" and args[0] == {moment!r} and Finaliser())
from tritwise.cli import main
main()
"""
    done = subprocess.run([sys.executable, "-c", script, "run", file, "a", *ON_CPU], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGINT, b"", b"")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_closed_streams_are_empty_ones(file):
    done = subprocess.run(
        ["sh", "-c", '"$@" <&- >&-', "sh", *COMMAND, "run", file, *ON_CPU], capture_output=True
    )
    assert done.returncode == 1 and done.stderr.startswith(b"error: The prompt is empty")


def test_escape_sequences_do_not_reach_the_terminal():
    assert printable("a\x1b[2J\x9b\tb\n") == "a\ufffd[2J\ufffd\tb\n"


@pytest.mark.parametrize("depth", [0, 64, 70])
def test_bench_times_as_many_rows_as_it_counts(file, depth, monkeypatch, capsys):
    steps, compile_plan = [], get_backend("reference").compile

    def compile_and_watch(plan):
        program = compile_plan(plan)
        submit = program.submit
        program.submit = lambda step: steps.append(step) or submit(step)
        return program

    monkeypatch.setattr(get_backend("reference"), "compile", compile_and_watch)
    bench_model(file, "reference", prompt=20, tokens=6, depth=depth, repeats=2, as_json=True)
    result = json.loads(capsys.readouterr().out)
    assert result["prompt_tps"] > 0 and result["decode_tps"] > 0 and all(step.logits for step in steps)
    timed = [step.rows().positions.tolist() for step in steps if step.rows().positions[-1] >= depth]
    decode = [[position] for position in range(depth, depth + 6)]
    assert timed == [list(range(depth, depth + 20))] * 3 + decode[:4] + decode * 2


def test_check_passes_a_sound_device_and_fails_a_broken_one(file, monkeypatch, capsys):
    assert check_model(file, "cpu")
    compile_plan = get_backend("cpu").compile

    def compile_without_positions(plan):
        next(op for op in plan.ops if hasattr(op, "rope")).rope.frequencies[:] = 0
        return compile_plan(plan)

    monkeypatch.setattr(get_backend("cpu"), "compile", compile_without_positions)
    assert not check_model(file, "cpu")
    assert "FAILED" in capsys.readouterr().out
