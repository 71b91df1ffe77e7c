"""What a model's outputs mean, and how closely another model's outputs follow them."""
