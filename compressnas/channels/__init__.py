"""Which channels must go together, and how to cut them out."""
