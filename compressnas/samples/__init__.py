"""Users' data as batches."""
