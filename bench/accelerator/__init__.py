"""`python -m bench --accelerator`: three models, trained by jaxflow, by hand-written JAX and by PyTorch."""
