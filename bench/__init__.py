"""Compares shoal with llama.cpp on one machine. bench/README.md gives the method."""
