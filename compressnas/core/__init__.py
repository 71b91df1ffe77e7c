"""Load a model, measure and verify a result, and report on it."""
