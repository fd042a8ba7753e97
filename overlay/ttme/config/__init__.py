"""Settings, their defaults, and study files."""
