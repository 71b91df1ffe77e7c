"""What a candidate network is worth: its RMI loss or its trained score, on many workers, journalled."""
