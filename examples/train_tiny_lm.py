"""Train a small ternary language model from scratch on a text file, and export it as GGUF.

    python examples/train_tiny_lm.py book.txt --out tiny
    torchrun --standalone --nproc-per-node 2 examples/train_tiny_lm.py book.txt --out tiny
    tritwise run tiny/model.gguf "Once upon a time"

It needs `pip install tritwise[torch] transformers matplotlib`.
"""

import argparse
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import Progress, TextColumn
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import tritwise as tw
from tritwise.nn import use_bitlinear

END = "<|endoftext|>"
HEAD_SIZE = 64  # also the block of Q2_0, so every width is a multiple of it
HELD_OUT = 0.05  # of the text, at its end
EVALUATIONS = 10


def parse_arguments():
    def count(text):
        if int(text) < 1:
            raise ValueError
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file; half a megabyte or more works well")
    parser.add_argument("--out", type=Path, default=Path("tiny"), help="a folder for model.gguf and loss.png")
    parser.add_argument("--steps", type=count, default=1000)
    parser.add_argument("--batch", type=count, default=16, help="sequences per step and process")
    parser.add_argument("--context", type=count, default=64, help="tokens per sequence")
    parser.add_argument("--width", type=count, default=128, help=f"a multiple of {HEAD_SIZE}")
    parser.add_argument("--layers", type=count, default=3)
    parser.add_argument("--vocabulary", type=count, default=1024)
    parser.add_argument("--rate", type=float, default=6e-3, help="the highest learning rate")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--overwrite", action="store_true", help="replace the results of an earlier run")
    options = parser.parse_args()
    if options.width % HEAD_SIZE or options.context < 16:
        parser.error(f"--width must be a multiple of {HEAD_SIZE}, and --context at least 16")
    for name in "model.gguf", "loss.png":
        if (options.out / name).exists() and not options.overwrite:
            parser.error(f"{options.out / name} exists. Choose another --out, or pass --overwrite")
    try:
        text = options.text.read_text("utf-8-sig")
        options.out.mkdir(parents=True, exist_ok=True)
    except UnicodeDecodeError:
        parser.error(f"{options.text} is not UTF-8 text. Save it as UTF-8")
    except OSError as error:
        parser.error(str(error))
    return options, text


def train_tokenizer(text, size):
    """Byte-level BPE, split as GPT-2 does, which every GGUF runtime knows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(text.splitlines(keepends=True), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=END, eos_token=END)


def build_model(options, tokenizer):
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=options.width,
        intermediate_size=3 * options.width,
        num_hidden_layers=options.layers,
        num_attention_heads=options.width // HEAD_SIZE,
        max_position_embeddings=options.context,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    # GGUF's ternary types hold float16 scales, so training with those makes the export exact.
    return use_bitlinear(LlamaForCausalLM(config), scale_dtype=torch.float16)


def loss_of(model, sequences):
    return model(input_ids=sequences, labels=sequences, use_cache=False).loss


def train(model, sequences, held_out, options, rank):
    """Returns each step's loss, and the loss on held-out text by step."""
    parallel = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimiser = torch.optim.AdamW(model.parameters(), options.rate, (0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / (0.05 * options.steps), 1, 1.5 * (1 - step / options.steps))
    )
    draws, losses, checks = torch.Generator().manual_seed(options.seed + rank), [], {}
    columns = *Progress.get_default_columns(), TextColumn("loss {task.fields[loss]:.3f}")
    with Progress(*columns, console=Console(quiet=rank > 0), refresh_per_second=2) as bar:
        task = bar.add_task("Training", total=options.steps, loss=math.nan)
        for step in range(1, options.steps + 1):
            loss = loss_of(
                parallel, sequences[torch.randint(len(sequences), [options.batch], generator=draws)]
            )
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            losses.append(loss.item())
            bar.update(task, advance=1, loss=losses[-1])
            if rank == 0 and (step % math.ceil(options.steps / EVALUATIONS) == 0 or step == options.steps):
                with torch.no_grad():
                    checks[step] = loss_of(model, held_out).item()
                bar.console.print(f"step {step}: held-out loss {checks[step]:.3f}", highlight=False)
    return losses, checks


def plot(losses, checks, path):
    axes = Figure(figsize=(7, 4), layout="constrained").subplots()
    axes.plot(range(1, len(losses) + 1), losses, linewidth=0.8, label="training")
    axes.plot(list(checks), list(checks.values()), "o-", label="held out")
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.legend()
    axes.figure.savefig(path, dpi=120)


def export(model, tokenizer, prompt, options):
    """Write the file, and check in tritwise's runtime that it is the model that was trained."""
    path = tw.convert(
        model, options.out / "model.gguf", "q2_0", tokenizer=tokenizer, overwrite=options.overwrite
    ).path
    runtime = tw.load(path, options.device)
    with torch.no_grad():
        trained = model(prompt[None]).logits[0].cpu()
    error = (torch.from_numpy(runtime.logits(prompt.tolist())) - trained).norm() / trained.norm()
    print(f"Wrote {path}. Its logits differ from the trained model's by a relative {error:.1e}.")
    start = tokenizer.decode(prompt[:8])
    print(
        repr(start + runtime.generate(prompt[:8].tolist(), max_tokens=options.context - 8, seed=options.seed))
    )


def main():
    options, text = parse_arguments()
    rank, device = int(os.environ.get("RANK", 0)), torch.device(options.device)
    if "RANK" in os.environ:  # started by torchrun
        tw.set_threads(torch.get_num_threads())
        if device.type == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(options.seed)

    shared = [train_tokenizer(text, options.vocabulary) if rank == 0 else None]
    if dist.is_initialized():
        dist.broadcast_object_list(shared)
    tokenizer = shared[0]
    tokens = torch.tensor(tokenizer.backend_tokenizer.encode(text).ids, device=device)
    if len(tokens) < 4 * options.context:
        raise SystemExit(
            f"{options.text} has {len(tokens)} tokens, but training needs {4 * options.context}."
        )
    split = len(tokens) - max(options.context, int(HELD_OUT * len(tokens)))
    sequences = tokens[:split].unfold(0, options.context, 1)
    held_out = tokens[split:].unfold(0, options.context, options.context)[:64].contiguous()

    model = build_model(options, tokenizer).to(device)
    losses, checks = train(model, sequences, held_out, options, rank)
    if dist.is_initialized():
        dist.destroy_process_group()
    if rank == 0:
        plot(losses, checks, options.out / "loss.png")
        export(model, tokenizer, held_out[0], options)


if __name__ == "__main__":
    main()
