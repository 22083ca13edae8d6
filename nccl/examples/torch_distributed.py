"""Checks torch.distributed's collectives on whichever libnccl.so.2 is loaded.

Nothing here knows of allfuse.

    torchrun --standalone --nproc-per-node 2 torch_distributed.py
"""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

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

values = torch.tensor([rank - 1], device=device)
dist.all_reduce(values, dist.ReduceOp.MIN)
check("an int64 minimum", values, torch.tensor([-1], device=device))

objects = [None] * ranks if rank == 0 else None
dist.gather_object("x" * rank, objects)
assert rank != 0 or objects == ["x" * other for other in range(ranks)], "gather_object is wrong"

for sizes in [3] * ranks, [rank + other for other in range(ranks)]:
    values = torch.empty(sum(sizes), dtype=torch.int64, device=device)
    dist.all_to_all_single(values, torch.full_like(values, rank), sizes, sizes)
    check("all_to_all_single", values.cpu(), torch.arange(ranks).repeat_interleave(torch.tensor(sizes)))

sharded = distribute_tensor(part(rank, 1001, torch.float32), init_device_mesh("cuda", (ranks,)), [Shard(0)])
check("distribute_tensor", sharded.full_tensor(), part(0, 1001, torch.float32))

with tempfile.TemporaryDirectory() as own_folder:
    folder, loaded = [own_folder], {"weight": torch.zeros_like(sharded)}
    dist.broadcast_object_list(folder)
    checkpoint.save({"weight": sharded}, checkpoint_id=folder[0])
    checkpoint.load(loaded, checkpoint_id=folder[0])
    check("a checkpoint", loaded["weight"].full_tensor(), part(0, 1001, torch.float32))

# Each stage of the pipeline doubles its input.
layer, batch = torch.nn.Linear(8, 8, bias=False, device=device), part(0, 64, torch.float32).view(8, 8)
layer.weight.data = 2 * torch.eye(8, device=device)
pipeline = ScheduleGPipe(PipelineStage(layer, rank, ranks, device), n_microbatches=4)
values = pipeline.step(*[batch] * (rank == 0))
if rank == ranks - 1:
    check("a pipeline", values, batch * 2**ranks)

graph, values = torch.cuda.CUDAGraph(), part(rank, 4096, torch.bfloat16)
with torch.cuda.graph(graph):
    dist.all_reduce(values)
graph.replay()
check("a captured all_reduce", values, total(4096, torch.bfloat16))
del graph

dist.barrier()
dist.destroy_process_group()
print(f"rank {rank} of {ranks}: all results are right")
