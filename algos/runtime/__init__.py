"""Executes algorithms: collectors, compiling, CUDA graphs, checkpoints and reward providers. Not public."""
