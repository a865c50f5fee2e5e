"""Optional dependencies, imported on first use."""

import importlib
from typing import Any

from jaxflow.core.errors import MissingExtraError


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or say which of jaxflow's extras brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which comes with jaxflow's `{extra}` extra ({error}).\n"
            f'    in the jaxflow checkout, run:  pip install ".[{extra}]"'
        ) from error
