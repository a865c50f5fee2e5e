"""What is stored about a pipeline: iterator states, cache files and identities."""
