"""Evaluates a formula by XLA, on a block of pairs at a time."""
