"""Token files, causal-LM batches, and mapping token scores to characters."""

from shapespec.tokens.batches import CausalBatch, HeldByRank, causal_batch, dummy_batches
from shapespec.tokens.blocks import TokenBlocks
from shapespec.tokens.offsets import token_to_char
from shapespec.tokens.scan import scan_tokens

__all__ = [
    "CausalBatch",
    "HeldByRank",
    "TokenBlocks",
    "causal_batch",
    "dummy_batches",
    "scan_tokens",
    "token_to_char",
]
