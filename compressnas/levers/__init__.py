"""The ways to make a model cheaper, one module each."""
