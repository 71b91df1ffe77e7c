"""Statistics, least squares, distillation and fidelity: how a smaller model comes to behave like the original."""
