"""Benchmarks of quantised checkpoints and of the quantised KV cache."""
