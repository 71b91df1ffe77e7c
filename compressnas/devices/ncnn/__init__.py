"""ncnn on a CPU, here or on a board. Models are converted on this machine by pnnx."""
