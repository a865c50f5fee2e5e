"""What every other part builds on: specs, keys, tracing, storage and errors."""
