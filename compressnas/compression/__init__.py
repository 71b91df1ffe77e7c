"""Shrink a given model: list its plans, price them, select one under T, and build candidates."""
