"""Loads algorithm, bonus, encoder and environment code, with its metadata and its dependencies."""
