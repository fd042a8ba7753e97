"""The framework adapters, which are the only code that imports upstream."""
