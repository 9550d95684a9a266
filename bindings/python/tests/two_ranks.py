"""One of two processes that train with operators on the CPU: `python two_ranks.py RANK STORE`. See `test_distributed.py`."""

import copy
import sys

import torch
import torch.distributed as distributed
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

from mosaic import kernels


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(8))

    def forward(self, x):
        return kernels.softmax(kernels.rms_norm(x, self.weight)) + x


def data_parallel(wrap, gather):
    model, x = torch.nn.Sequential(Layer(), Layer()), torch.randn(2, 3, 8)
    whole, parallel = copy.deepcopy(model), wrap(model)
    optimizers = [torch.optim.SGD(it.parameters(), 0.5) for it in (whole, parallel)]
    for _ in range(2):
        whole(x).square().mean().backward()
        parallel(x[distributed.get_rank()]).square().mean().backward()
        torch.testing.assert_close(
            [gather(it.grad) for it in model.parameters()], [it.grad for it in whole.parameters()]
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def sharded_parameters(model):
    for module in [*model, model]:
        fully_shard(module, mesh=MESH)
    return model


def sharded(function, tensors, placements, result, *, is_local=True, tolerance=1e-5):
    """The function has this placement, the whole tensors' values and gradients, and needs no other rank if `is_local`."""
    tensors = [it.requires_grad_(it.is_floating_point()) for it in tensors]
    parts = [distribute_tensor(it, MESH, [place]) for it, place in zip(tensors, placements, strict=True)]
    with CommDebugMode() as traffic:
        got = function(*parts)
    assert (got.placements, traffic.get_total_counts() == 0) == ((result,), is_local), (got.placements, placements)
    found = []
    for y, inputs in [(got.full_tensor(), parts), (function(*tensors), tensors)]:
        gradients = torch.autograd.grad(y.float().square().sum(), [it for it in inputs if it.requires_grad])
        found.append([y, *(it.full_tensor() if inputs is parts else it for it in gradients)])
    for ours, theirs in zip(*found, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * theirs.abs().max().item())


def sharding_rules():
    x, weight = torch.randn(2, 5, 8), torch.randn(8)
    for axis in (0, 1):
        sharded(kernels.rms_norm, [x, weight], [Shard(axis), Replicate()], Shard(axis))
    sharded(kernels.softmax, [torch.randn(8)], [Shard(0)], Replicate(), is_local=False)
    own = x.detach()[distributed.get_rank()]
    with torch.no_grad():
        torch.testing.assert_close(
            kernels.rms_norm(own, distribute_tensor(weight, MESH)), kernels.rms_norm(own, weight)
        )
    a, b = torch.randn(8, 32, dtype=torch.bfloat16), torch.randn(32, 16, dtype=torch.bfloat16)
    sharded(kernels.gemm, [a, b], [Replicate(), Shard(1)], Shard(1), tolerance=2e-2)
    sharded(kernels.gemm, [a, b], [Shard(1), Shard(0)], Partial(), tolerance=2e-2)
    q, k, v = (torch.randn(1, heads, 8, 16, dtype=torch.bfloat16) for heads in (4, 2, 2))
    sharded(kernels.attention, [q, k, v], [Shard(1)] * 3, Shard(1), tolerance=2e-2)
    torch.manual_seed(distributed.get_rank())
    dropped = kernels.attention(*[distribute_tensor(k.detach(), MESH)] * 3, dropout=0.5).to_local().float()
    distributed.broadcast(first := dropped.clone(), 0)
    assert torch.equal(dropped, first)
    # An activation needs whole sums, so the rule of the call before must not serve it.
    parts = [distribute_tensor(it.detach(), MESH, [Shard(axis)]) for it, axis in [(a, 1), (b, 0)]]
    for activation in (None, "relu"):
        got, expected = (kernels.gemm(*it, activation=activation) for it in (parts, (a.detach(), b.detach())))
        torch.testing.assert_close(got.full_tensor(), expected, rtol=2e-2, atol=1e-1)


CHECKS = {
    "ddp": lambda: data_parallel(torch.nn.parallel.DistributedDataParallel, lambda gradient: gradient),
    "fsdp2": lambda: data_parallel(sharded_parameters, lambda gradient: gradient.full_tensor()),
    "dtensor": sharding_rules,
}

if __name__ == "__main__":
    distributed.init_process_group(
        "gloo", store=distributed.FileStore(sys.argv[2], 2), rank=int(sys.argv[1]), world_size=2
    )
    MESH = init_device_mesh("cpu", (2,))
    for name, check in CHECKS.items():
        torch.manual_seed(0)
        check()
        print(name, flush=True)
    distributed.destroy_process_group()
