"""Statistics, least squares and distillation: how a smaller model comes to behave like the original."""
