"""Which samples are so alike that they count as one piece of evidence."""
