"""How a user's function is named and called, whether it is traced or plain."""

from collections.abc import Callable

from jaxflow.core.aliases import Element
from jaxflow.core.padding import Masked


def label_of(stage_name: str, function: object) -> str:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return f"{stage_name}({name})"


def call(function: Callable[..., Element], element: Element, *first: object) -> Element:
    """Call a user's function: a plain tuple is unpacked, and anything else is passed whole."""
    return function(*first, *element) if type(element) is tuple else function(*first, element)


def unmasked(element: Element) -> Element:
    return element.data if isinstance(element, Masked) else element
