"""Training and generation in PyTorch, against transformers' BitNet layers, eager and compiled.

python -m benchmarks.training layers --device cuda --out benchmarks/results/cuda_training.jsonl
python -m benchmarks.training generate --layers 30 --out benchmarks/results/cpu_generate.jsonl
"""

import argparse
import copy
import multiprocessing
import os
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, wait
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import nn
from transformers.integrations import bitnet

from benchmarks.harness import SHAPES, Report, check, geometric_mean
from tritwise.nn import BitLinear, pack_model

WIDTH, FFN_WIDTH, LAYERS, VOCABULARY = 2560, 6912, 30, 128256  # of BitNet b1.58 2B4T
PROMPT_TOKENS = 16
GPU_DEPTH = 10  # layers in a step
STEPS = {}  # the rivals of a worker process


def step(layers, inputs, grad, autocast):
    """As in a model: every layer forward, then one backward pass for their inputs and weights."""
    with torch.autocast(grad.device.type, torch.bfloat16, enabled=autocast, cache_enabled=False):
        outputs = [layer(x) for layer, x in zip(layers, inputs, strict=True)]
    grads = torch.autograd.grad(outputs, [*inputs, *(layer.weight for layer in layers)], [grad] * len(layers))
    return outputs[0].detach(), grads[0], grads[len(layers)]


def waiting(call):
    return lambda: (call(), torch.cuda.synchronize())


def graph_of(call):
    """A replay leaves out the host's time."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


def peak_megabytes(call):
    """Per layer, beyond weights and inputs."""
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    call()
    return round((torch.cuda.max_memory_allocated() - start) / 1e6 / GPU_DEPTH, 1)


def rival_steps(device, tokens, precision, n, k):
    """`precision` is the layer's type, or "autocast" for float32 weights with bfloat16 inputs."""
    autocast, depth = precision == "autocast", GPU_DEPTH if device == "cuda" else 1
    dtype = torch.bfloat16 if autocast else getattr(torch, precision)
    ours = [BitLinear(k, n, device=device, dtype=torch.float32 if autocast else dtype) for _ in range(depth)]
    with torch.device("meta"):
        peers = [bitnet.AutoBitLinear(k, n, False, online_quant=True) for _ in ours]
        plain = [nn.Linear(k, n, False) for _ in ours]
    for layer, *others in zip(ours, peers, plain, strict=True):
        others[0].weight = others[1].weight = layer.weight
    stacks = {
        "tritwise": ours,
        "transformers": peers,
        "transformers compiled": list(map(torch.compile, peers)),
    }
    inputs = [torch.randn(tokens, k, device=device, dtype=dtype, requires_grad=True) for _ in ours]
    grad = torch.randn(tokens, n, device=device, dtype=dtype)
    steps = {name: partial(step, layers, inputs, grad, autocast) for name, layers in stacks.items()}

    bound = 1e-3 if dtype is torch.float32 else 1e-2  # a value on a threshold may round either way
    expected = [each[:256].double().cpu().numpy() for each in steps["transformers"]()]
    for name in "tritwise", "transformers compiled":
        try:
            for part, actual, wanted in zip(("y", "grad x", "grad w"), steps[name](), expected, strict=True):
                check(f"{name}, {part}", actual[:256], wanted, bound)
        except SystemExit as wrong:
            if name == "tritwise":
                raise
            print(f"Left out, since a wrong answer has no speed: {wrong}")
            del steps[name]
    return steps | ({"nn.Linear": partial(step, plain, inputs, grad, autocast)} if device == "cuda" else {})


def prepare_case(device, *case):
    """In the case's own process, so that all compile at once, and each shape gets code of its own."""
    torch.manual_seed(0)
    STEPS.update(rival_steps(device, *case))
    for call in STEPS.values():
        call()
    if device == "cuda":
        torch.cuda.empty_cache()


def time_case(device, labels, rounds):
    report = Report(device)
    if device == "cpu":
        return [report.time(labels, STEPS, 1, rounds)]
    eager = {name: waiting(call) for name, call in STEPS.items()}
    peaks = {name: peak_megabytes(call) for name, call in eager.items()}
    report.time(labels | {"megabytes": peaks}, eager, GPU_DEPTH, rounds)
    try:
        graphs = {name: waiting(graph_of(call)) for name, call in STEPS.items()}
    except RuntimeError as error:
        print(f"No CUDA graph for {labels}: {error}")
        return report.rows
    report.time(labels | {"work": "the same in a CUDA graph"}, graphs, GPU_DEPTH, rounds)
    del graphs
    torch.cuda.empty_cache()
    return report.rows


def time_layers(report, device, tokens, precisions, rounds, signal):
    """Prepare the cases side by side, then time them one by one."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    cases = [(tokens, precision, *shape) for precision in precisions for shape in SHAPES["bitnet-2b4t"]]
    workers = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in cases]
    ready = [each.submit(prepare_case, device, *case) for each, case in zip(workers, cases, strict=True)]
    wait(ready)
    print("Compiled and checked.", flush=True)
    while signal and not signal.exists():
        time.sleep(0.05)
    for worker, prepared, (_, precision, *shape) in zip(workers, ready, cases, strict=True):
        labels = {"work": "forward and backward", "precision": precision, "tokens": tokens, "shape": shape}
        if not prepared.exception():
            report.rows += worker.submit(time_case, device, labels, rounds).result()
    for prepared in ready:
        prepared.result()  # a failure is raised after the other cases have printed their rows


def summarize(rows):
    ratios = defaultdict(list)
    for row in rows:
        for peer in "transformers", "nn.Linear":
            if times := [us for name, us in row["us"].items() if name.startswith(peer)]:
                ratios[row["work"], row["precision"], peer].append(min(times) / row["us"]["tritwise"])
    for case, each in ratios.items():
        print(f"{', '.join(case)}: {geometric_mean(each):.2f}x", [round(ratio, 2) for ratio in each])


def bitnet_model(layers, linear_class):
    """2B4T as transformers loads it, with random weights. Fewer layers get their share of the vocabulary."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": FFN_WIDTH, "num_hidden_layers": layers}
    config = transformers.BitNetConfig(
        vocab_size=VOCABULARY * layers // LAYERS,
        tie_word_embeddings=True,
        bos_token_id=1,
        eos_token_id=None,
        **sizes,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    quantization = transformers.BitNetQuantConfig(linear_class=linear_class)
    bitnet.replace_with_bitnet_linear(model, ["lm_head"], quantization).to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    model.tie_weights()
    levels = torch.randint(-1, 2, (FFN_WIDTH * WIDTH + 1000,), dtype=torch.int8).bfloat16()
    for index, (name, tensor) in enumerate(model.state_dict().items()):
        if tensor.dtype is torch.uint8:
            tensor.copy_(bitnet.pack_weights(torch.randint(-1, 2, (4 * len(tensor), tensor.shape[1]))))
        elif name.endswith("_proj.weight"):
            tensor.copy_(levels[index : index + tensor.numel()].view_as(tensor))
        elif name.endswith("weight_scale"):
            tensor.fill_(0.02 if linear_class == "autobitlinear" else 50)
        elif tensor.ndim == 1:
            tensor.fill_(1)
        elif name != "lm_head.weight":
            tensor.copy_(torch.randn(len(tensor), 1).bfloat16() * levels[:WIDTH])
            tensor[:, ::7] = torch.randn(len(tensor), len(range(0, WIDTH, 7)))
    return model.eval()


def sharing_weights(model):
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def time_generation(report, layers, linear_class, tokens, rounds, compiled):
    peer = bitnet_model(layers, linear_class)
    start = time.perf_counter()
    ours = pack_model(sharing_weights(peer))
    print(f"pack_model took {time.perf_counter() - start:.1f} s")
    prompt = torch.arange(PROMPT_TOKENS)[None]
    with torch.no_grad():
        check("logits", ours(prompt).logits, peer(prompt).logits.double().numpy(), 0.1)  # bfloat16 throughout
    options = {"max_new_tokens": tokens, "do_sample": False}
    rivals = {"tritwise": partial(ours.generate, prompt, **options)}
    rivals["transformers"] = partial(peer.generate, prompt, **options)
    if compiled:
        other = sharing_weights(peer)
        other.forward = torch.compile(other.forward)
        rivals["transformers compiled"] = partial(
            other.generate, prompt, cache_implementation="static", **options
        )
    labels = {"work": "generate", "layers": layers, "linear_class": linear_class, "prompt": PROMPT_TOKENS}
    row = dict(report.time(labels | {"tokens": tokens}, rivals, tokens, rounds)["us"])
    mine = row.pop("tritwise")
    print(f"{1e6 / mine:.1f} tokens/s, {min(row.values()) / mine:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=["layers", "generate"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--precisions", nargs="+", choices=["float32", "bfloat16", "autocast"])
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--linear-class", default="autobitlinear", choices=["autobitlinear", "bitlinear"])
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled peer of generate")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--wait-for", type=Path, help="compile now, and time once this file exists")
    parser.add_argument("--out")
    options = parser.parse_args()
    torch.manual_seed(0)
    report, gpu = Report(options.device, transformers=transformers.__version__), options.device == "cuda"
    if options.work == "generate":
        settings = options.layers, options.linear_class, options.tokens or 32, options.rounds
        time_generation(report, *settings, not options.no_compile)
    else:
        precisions = options.precisions or (["bfloat16", "autocast"] if gpu else ["float32"])
        tokens = options.tokens or (4096 if gpu else 512)
        time_layers(report, options.device, tokens, precisions, options.rounds, options.wait_for)
        summarize(report.rows)
    if options.out:
        report.save(options.out)


if __name__ == "__main__":
    main()
