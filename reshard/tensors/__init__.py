"""Lazy tensors: lists of pieces of stored arrays, constants and computations."""
