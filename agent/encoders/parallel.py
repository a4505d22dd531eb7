"""Encoding shards of a minibatch in parallel, in the forward and the backward pass.

torch's intra-op threads synchronise after every operation. The operations are small, so when another process preempts
one thread, the rest mostly wait. Threads that each encode their own shard synchronise twice per gradient step.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor

MIN_FRAMES_PER_THREAD = 48  # below this, a thread costs more than it saves

Encode = Callable[[Tensor], Tensor]


@cache
def _get_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count, "encoder", torch.set_num_threads, (1,))


class _ParallelEncode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, encode: Encode, shards: Sequence[Tensor], pool: ThreadPoolExecutor, *weights: Tensor
    ) -> Tensor:
        def encode_shard(shard: Tensor) -> Tensor:
            with torch.set_grad_enabled(bool(weights)):
                return encode(shard)

        ctx.pool, ctx.weights, ctx.outputs = pool, weights, list(pool.map(encode_shard, shards))
        return torch.cat(ctx.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        def compute_gradients(output: Tensor, gradient: Tensor) -> Sequence[Tensor]:
            return torch.autograd.grad(output, ctx.weights, gradient, materialize_grads=True)

        shard_gradients = ctx.pool.map(
            compute_gradients, ctx.outputs, gradients[0].split([len(output) for output in ctx.outputs])
        )
        return (
            None,
            None,
            None,
            *(torch.stack(weight_gradients).sum(0) for weight_gradients in zip(*shard_gradients, strict=True)),
        )


def apply_in_threads(encode: Encode, indices: Tensor, thread_count: int, weights: Sequence[Tensor]) -> Tensor:
    """Equivalent to `encode(indices)`, which must process each index independently. `weights` are its parameters."""
    if (shard_count := min(thread_count, len(indices) // MIN_FRAMES_PER_THREAD)) < 2:
        return encode(indices)
    tracked_weights = weights if torch.is_grad_enabled() else ()
    return _ParallelEncode.apply(
        encode, indices.tensor_split(shard_count), _get_thread_pool(thread_count), *tracked_weights
    )
