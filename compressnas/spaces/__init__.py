"""Families of architectures for `search`."""
