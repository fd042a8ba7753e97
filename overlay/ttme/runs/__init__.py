"""The run directory, its metadata, and the inputs that a run starts from."""
