"""The upstream frameworks' lock file, checkouts, patches and audit."""
