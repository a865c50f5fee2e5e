"""Where pipelines start."""
