"""Value types and constants that several packages share."""
