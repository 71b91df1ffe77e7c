"""Targets: where a model runs, and the raw times and outputs that come back."""
