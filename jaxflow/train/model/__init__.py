"""A model, and what a step does with it: score it, differentiate it and update it."""
