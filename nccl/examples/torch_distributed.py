"""Checks torch.distributed's collectives on whichever libnccl.so.2 is loaded.

Nothing here knows of allfuse.

    torchrun --standalone --nproc-per-node 2 torch_distributed.py
"""

import os

import torch
import torch.distributed as dist

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
rank, ranks = dist.get_rank(), dist.get_world_size()


def part(rank, count, dtype):
    """Small whole numbers, whose sums are exact in any order."""
    return ((torch.arange(count, device=device) * 7 + rank * 3) % 11).to(dtype)


def total(count, dtype):
    return sum(part(other, count, dtype) for other in range(ranks))


def check(name, found, expected):
    assert torch.equal(found, expected), f"rank {rank}: {name} is wrong"


for dtype in torch.float16, torch.bfloat16, torch.float32:
    for count in 1, 4096, 50257:
        values = part(rank, count, dtype)
        dist.all_reduce(values)
        check("all_reduce", values, total(count, dtype))

        share = torch.empty(count, dtype=dtype, device=device)
        dist.reduce_scatter_tensor(share, part(rank, ranks * count, dtype))
        check("reduce_scatter", share, total(ranks * count, dtype).chunk(ranks)[rank])

gathered = torch.empty(ranks * 5, dtype=torch.int64, device=device)
dist.all_gather_into_tensor(gathered, part(rank, 5, torch.int64))
check("all_gather", gathered, torch.cat([part(other, 5, torch.int64) for other in range(ranks)]))

values = part(rank, 5, torch.uint8)
dist.broadcast(values, src=ranks - 1)
check("broadcast", values, part(ranks - 1, 5, torch.uint8))

graph, values = torch.cuda.CUDAGraph(), part(rank, 4096, torch.bfloat16)
with torch.cuda.graph(graph):
    dist.all_reduce(values)
graph.replay()
check("a captured all_reduce", values, total(4096, torch.bfloat16))
del graph

dist.barrier()
dist.destroy_process_group()
print(f"rank {rank} of {ranks}: all results are right")
