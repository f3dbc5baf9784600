#!/usr/bin/env python3
"""Train Meshwright's GPT-2 module in a plain PyTorch loop, and print the speed as a line of JSON.

    python scripts/baseline.py tiny torch-ddp

This is what scripts/benchmark.py times Meshwright against. It runs two CPU ranks of one thread each, in fp32, with
fused AdamW and clipping. `gemm` trains nothing: it is the speed of a step whose arithmetic all ran in large products.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from benchmark import LIMIT, WARMUP_STEPS, WORKLOADS, Workload
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from meshwright.conf.layout import ModelConfig
from meshwright.models.gpt2.module import GPT2

RANKS = 2
PRODUCT_SIDE = 2048
PRODUCT_REPEATS = 15
# glibc then keeps freed blocks for the next step, which is faster and takes more memory.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def median_seconds(action: Callable[[], object], repeats: int) -> float:
    """Each repeat lasts until the slower rank has finished it."""
    durations = []
    for _ in range(WARMUP_STEPS + repeats):
        began = time.perf_counter()
        action()
        dist.barrier()
        durations.append(time.perf_counter() - began)
    return statistics.median(durations[WARMUP_STEPS:])


def parallel_model(work: Workload, peer: str, compiled: bool) -> nn.Module:
    shape = {"n_layer": work.layers, "n_embd": work.width, "n_head": work.heads}
    model = GPT2(ModelConfig(**shape, vocab_size=work.vocabulary, n_positions=work.seq_len))
    for weight in model.parameters():
        if weight.dim() == 2:  # torch's default for a tied embedding saturates the softmax, and denormals are slow
            nn.init.normal_(weight, std=0.02)
    if compiled:
        for layer in model.h:
            layer.compile()
    if peer == "torch-ddp":
        return DistributedDataParallel(model, gradient_as_bucket_view=True)
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    for layer in model.h:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def next_token_loss(logits: Tensor, samples: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(end_dim=1), samples[:, 1:].flatten())


def training_speed(work: Workload, peer: str, compiled: bool) -> float:
    torch.manual_seed(0)  # the ranks draw the same weights and the same batch, and each keeps its share of the batch
    model = parallel_model(work, peer, compiled)
    batch = torch.randint(work.vocabulary, (work.batch, work.seq_len + 1))
    micro_batches = batch.chunk(RANKS)[dist.get_rank()].split(work.micro_batch)
    loss_of = torch.compile(next_token_loss) if compiled else next_token_loss
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    # DDP reduces only in the last backward. FSDP2 reduces in each, as stage 3 does, so that gradients stay sharded.
    accumulating = model.no_sync if isinstance(model, DistributedDataParallel) else nullcontext

    def train_step() -> None:
        for samples in micro_batches:
            with nullcontext() if samples is micro_batches[-1] else accumulating():
                (loss_of(model(samples[:, :-1]), samples) / len(micro_batches)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return work.batch * work.seq_len / median_seconds(train_step, work.timed_steps)


def limit_speed(work: Workload) -> float:
    """Backward counts as two forwards, and causal attention as half."""
    left, right, result = torch.randn(3, PRODUCT_SIDE, PRODUCT_SIDE)
    seconds = median_seconds(partial(torch.mm, left, right, out=result), PRODUCT_REPEATS)
    layer = 12 * work.width**2 + work.seq_len * work.width
    multiply_adds_per_token = 3 * (work.layers * layer + work.vocabulary * work.width)
    return RANKS * PRODUCT_SIDE**3 / seconds / multiply_adds_per_token


def run_rank(rank: int, arguments: argparse.Namespace, store_path: str) -> None:
    dist.init_process_group("gloo", store=dist.FileStore(store_path, RANKS), rank=rank, world_size=RANKS)
    work = WORKLOADS[arguments.workload]
    work = work._replace(timed_steps=arguments.steps or work.timed_steps)
    speed = limit_speed(work) if arguments.peer == LIMIT else training_speed(work, arguments.peer, arguments.compile)
    if rank == 0:
        print(json.dumps({**vars(arguments), "tokens_per_s": speed}), flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("peer", choices=("torch-ddp", "torch-fsdp2", LIMIT))
    parser.add_argument("--compile", action="store_true", help="run the layers and the loss through torch.compile")
    parser.add_argument("--malloc", action="store_true", help="have glibc keep the memory that a step frees")
    parser.add_argument("--steps", type=int, help="timed steps (default: the workload's)")
    arguments = parser.parse_args()
    os.environ.update(TUNED_ALLOCATOR if arguments.malloc else {}, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    os.environ["MKL_NUM_THREADS"] = "1"  # torch prefers this to OMP_NUM_THREADS, if the shell has set it
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, args=(arguments, f"{folder}/store"), nprocs=RANKS)


if __name__ == "__main__":
    main()
