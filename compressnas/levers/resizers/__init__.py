"""The ways to run a model on a smaller image or on fewer steps, among which the resolution lever picks."""
