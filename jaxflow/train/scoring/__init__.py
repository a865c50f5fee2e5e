"""From outputs and targets to exact, weighted totals."""
