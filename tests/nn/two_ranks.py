"""Under `torchrun`: check DDP's gradients against one process's, then run the example with the arguments."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn

from examples import train_tiny_lm
from tritwise.nn import BitLinear, pack_model


def check_gradients():
    torch.manual_seed(0)
    whole = nn.Sequential(BitLinear(64, 32, True), pack_model(BitLinear(32, 32)), BitLinear(32, 8))
    batches = torch.randn(2, 2, 5, 64)  # rank, accumulation step, rows, inputs
    parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(whole))
    first, second = batches[dist.get_rank()]
    with parallel.no_sync():
        parallel(first).square().sum().backward()
    parallel(second).square().sum().backward()
    (whole(batches).square().sum() / 2).backward()
    for ours, expected in zip(parallel.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, expected.grad)


def train(model, *arguments, original=train_tiny_lm.train):
    check_gradients()
    results = original(model, *arguments)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    dist.all_gather(both := [torch.empty_like(weights) for _ in range(2)], weights)
    assert torch.equal(*both)
    print(f"rank {os.environ['RANK']} agrees")
    return results


if __name__ == "__main__":
    train_tiny_lm.train = train
    train_tiny_lm.main()
