"""A run: the compiled steps, and the epochs, validation and saving around them."""
