"""Encoding frames in chunks, to bound activation memory."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CACHE_BYTES = 2**20  # of frames whose float values fit in the CPU cache
MIN_VECTOR_ROWS = 64  # in a chunk of long vectors, since each chunk reads all of a large layer's weights
MAX_KEPT_BYTES = 2**27  # of frames whose activations, about six times as large, are in memory at once

# (indices, mean_weights) -> embeddings. `mean_weights` has each index's weight in a mean over the indices.
Embed = Callable[[Tensor, Tensor], Tensor]


def embed_in_chunks(
    encode: Callable[[Tensor], Tensor], indices: Tensor, item_bytes: int, for_cache: bool = False, thread_count: int = 1
) -> Tensor:
    """`item_bytes` is the input size per index. `thread_count` is the number of concurrent callers."""
    chunk_bytes = CACHE_BYTES if indices.is_cpu and for_cache else MAX_KEPT_BYTES
    chunks = list(indices.split(max(1, chunk_bytes // item_bytes)))
    if indices.is_cpu and thread_count * len(indices) * item_bytes > MAX_KEPT_BYTES and torch.is_grad_enabled():
        return torch.cat([checkpoint(encode, chunk, use_reentrant=False) for chunk in chunks])  # recomputed
    return torch.cat([encode(chunk) for chunk in chunks]) if len(chunks) > 1 else encode(chunks[0])
