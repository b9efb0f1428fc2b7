"""Stages that depend on earlier results: selecting settings, searching for them, and pre-training."""
