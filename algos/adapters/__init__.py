"""Adapters for bonuses, encoders and policies written as single-seed `nn.Module`s. Not public."""
