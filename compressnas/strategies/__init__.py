"""Strategies over choices. Quality and latency arrive as callables: nothing here knows of graphs or devices."""
