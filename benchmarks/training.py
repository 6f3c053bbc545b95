"""Training and generation in PyTorch, against transformers' BitNet layers, eager and compiled.

python -m benchmarks.training layers --device cuda --out benchmarks/results/training-cuda.jsonl
python -m benchmarks.training generate --layers 30 --out benchmarks/results/generate-cpu.jsonl
"""

import argparse
import copy
import time
from functools import partial

import torch
import transformers
from torch import nn
from transformers.integrations import bitnet

from benchmarks.harness import SHAPES, Report, check, geometric_mean
from tritwise.nn import BitLinear, pack_model

WIDTH, FFN_WIDTH, LAYERS, VOCABULARY = 2560, 6912, 30, 128256  # of BitNet b1.58 2B4T
PROMPT_TOKENS = 16


def steps(layer, x, grad, count, autocast):
    """Forward and backward, with the gradients of both the input and the weights."""
    for _ in range(count):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            y = layer(x)
        results = y, *torch.autograd.grad(y, (x, layer.weight), grad)
    if x.is_cuda:
        torch.cuda.synchronize()
    return results


def memory(layer, x, grad, autocast):
    """Megabytes beyond the inputs: kept for the backward pass, and at the peak of both passes."""
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        y = layer(x)
    kept = torch.cuda.memory_allocated() - start - y.nbytes
    torch.autograd.grad(y, (x, layer.weight), grad)
    return {"kept": round(kept / 1e6, 1), "peak": round((torch.cuda.max_memory_allocated() - start) / 1e6, 1)}


def time_layers(report, device, tokens, precision, shapes, rounds):
    """`precision` is the layer's type, or "autocast" for float32 weights with bfloat16 inputs."""
    autocast, calls, rows = precision == "autocast", 10 if device == "cuda" else 1, []
    dtype = torch.bfloat16 if autocast else getattr(torch, precision)
    for n, k in shapes:
        torch.compiler.reset()  # each shape gets code of its own
        ours = BitLinear(k, n, device=device, dtype=torch.float32 if autocast else dtype)
        peer, plain = (
            bitnet.AutoBitLinear(k, n, False, "meta", online_quant=True),
            nn.Linear(k, n, False, "meta"),
        )
        peer.weight = plain.weight = ours.weight
        layers = {"tritwise": ours, "transformers": peer, "transformers compiled": torch.compile(peer)}
        if device == "cuda":
            layers["nn.Linear"] = plain
        x = torch.randn(tokens, k, device=device, dtype=dtype, requires_grad=True)
        grad = torch.randn(tokens, n, device=device, dtype=dtype)
        pairs = zip(*(steps(layer, x, grad, 1, autocast) for layer in (ours, peer)), strict=True)
        for name, (actual, expected) in zip(("y", "grad x", "grad w"), pairs, strict=True):
            bound = 1e-3 if dtype is torch.float32 else 1e-2  # weights on a threshold may round either way
            check(name, actual[:256], expected[:256].detach().double().cpu().numpy(), bound)
        rivals = {name: partial(steps, layer, x, grad, calls, autocast) for name, layer in layers.items()}
        labels = {"work": "forward and backward", "precision": precision, "tokens": tokens, "shape": [n, k]}
        if device == "cuda":
            rivals["transformers compiled"]()
            labels["megabytes"] = {name: memory(layer, x, grad, autocast) for name, layer in layers.items()}
        rows.append(report.time(labels, rivals, calls, rounds)["us"])
    for peers in ["transformers", "transformers compiled"], ["nn.Linear"]:
        if peers[0] in rows[0]:
            ratios = [min(row[peer] for peer in peers) / row["tritwise"] for row in rows]
            print(
                f"{precision}, against {peers[0]}: {geometric_mean(ratios):.2f}x",
                [round(r, 2) for r in ratios],
            )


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
    parser.add_argument("--out")
    options = parser.parse_args()
    torch.manual_seed(0)
    report, gpu = Report(options.device, transformers=transformers.__version__), options.device == "cuda"
    if options.work == "generate":
        settings = options.layers, options.linear_class, options.tokens or 32, options.rounds
        time_generation(report, *settings, not options.no_compile)
    else:
        for precision in options.precisions or (["bfloat16", "autocast"] if gpu else ["float32"]):
            tokens = options.tokens or (4096 if gpu else 512)
            time_layers(report, options.device, tokens, precision, SHAPES["bitnet-2b4t"], options.rounds)
    if options.out:
        report.save(options.out)


if __name__ == "__main__":
    main()
