"""What a traced function gets in place of a string or a sequence of varying length."""

from typing import Any, NoReturn

from jaxflow.core.errors import TraceError


class Opaque:
    """Can be passed on or dropped. A sequence also has `.length`; anything else is an error."""

    def __init__(self, complaint: str, length: Any = None) -> None:
        self._complaint = complaint
        if length is not None:
            self.length = length

    def __repr__(self) -> str:
        return "<opaque host value>"

    def refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TraceError(self._complaint)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or name in ("_fields", "aval"):
            raise AttributeError(name)
        self.refuse()


_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_OTHER = (
    "eq ne lt le gt ge hash bool len iter contains getitem neg pos abs invert "
    "int float index str bytes format fspath array jax_array"
)
for _name in [*_BINARY.split(), *(f"r{name}" for name in _BINARY.split()), *_OTHER.split()]:
    setattr(Opaque, f"__{_name}__", Opaque.refuse)
