"""The RL update of TTT-Discover: the `Trainer` protocol, its back ends, and the client that upstream calls."""
