"""Allocates one machine's cores and memory, and manages the processes that run jobs on them."""
