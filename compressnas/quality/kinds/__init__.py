"""What an output means, one module for each kind."""
