"""Language model clients, inference engines and managed servers."""
