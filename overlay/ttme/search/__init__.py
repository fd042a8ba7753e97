"""The live search loop, which both framework adapters drive."""
