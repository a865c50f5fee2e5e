"""Functions traced once, saved models, and frozen TensorFlow graphs."""
