"""CNTK's minibatches, over any dataset of named streams."""
