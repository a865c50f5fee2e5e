"""Checks for your own pipelines, sources and programs, to call from any test framework."""

from jaxflow.testing.absent import absent_gpus
from jaxflow.testing.datasets import check_dataset

__all__ = ["absent_gpus", "check_dataset"]
