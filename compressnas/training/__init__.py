"""Gradient descent, and the teacher and the views that it learns from."""
