"""Batched environments as tensors: the task table, the contract and its back ends."""
