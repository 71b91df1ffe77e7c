"""Lower a float graph to int8 or fp16."""
