"""One file for each kind of stage. `stage` defines the protocol."""
