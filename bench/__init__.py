"""jaxflow beside its peers. Run `python -m bench --help` in the checkout."""
