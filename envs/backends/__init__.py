"""The implementations of `contract.Simulator`, one in each module."""
