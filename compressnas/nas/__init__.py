"""Find a network in a search space, and train it."""
