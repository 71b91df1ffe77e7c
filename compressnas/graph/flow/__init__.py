"""Open up If, Loop and Scan, so that the levers reach the layers in them."""
