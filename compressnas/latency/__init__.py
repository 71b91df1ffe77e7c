"""Robust timing, latency tables, and the time that a table predicts."""
