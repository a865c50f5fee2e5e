"""Names for the pytrees that are passed around. No type checker can see into one, so these are for the reader."""

from typing import Any, TypeAlias

Array: TypeAlias = Any  # a NumPy array or scalar on the host, a JAX array or tracer on the device
Element: TypeAlias = Any  # a pytree of arrays, and on the host also of text
ElementSpec: TypeAlias = Any  # a pytree of `Spec`
Block: TypeAlias = Any  # several host elements side by side: a pytree of columns, with a row for each
Address: TypeAlias = Any  # a pytree of integer arrays that says where elements are, with a row for each
Cursor: TypeAlias = Any  # a pytree that says how far a stage has been read
Json: TypeAlias = Any
TreeDef: TypeAlias = Any  # the structure of a pytree
