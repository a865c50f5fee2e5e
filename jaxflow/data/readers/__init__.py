"""The ways of reading a pipeline."""
