"""The public functions: each checks its options, calls the packages below and publishes the result."""
