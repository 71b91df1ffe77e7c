"""OpenVINO on a CPU, here or on a board."""
