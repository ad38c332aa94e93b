"""Compares the quality of shoal's quantiser with llama-quantize's."""
