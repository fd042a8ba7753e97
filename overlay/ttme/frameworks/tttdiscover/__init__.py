"""The TTT-Discover adapter. Modules that import ttt_discover need the checkout on the import path."""
