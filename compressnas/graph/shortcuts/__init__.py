"""Rewrites that give the same outputs in less time."""
