"""Parses and validates experiment files and flags, and resolves them into cells."""
