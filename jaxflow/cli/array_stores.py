"""The arrays in an HDF5 file or a Zarr store, opened without reading them."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeAlias

from jaxflow.core.errors import Error, FormatError
from jaxflow.core.extras import import_extra
from jaxflow.core.paths import Location, StorageOptions

StoredArray: TypeAlias = Any  # h5py's or zarr's


@contextlib.contextmanager
def arrays_in(location: Location, kind: str, options: StorageOptions) -> Iterator[dict[str, StoredArray]]:
    """Each array by its path in the store. `kind` is `hdf5` or `zarr`."""
    library = import_extra("h5py" if kind == "hdf5" else "zarr", "arrays")
    found: dict[str, object] = {}
    try:
        if kind == "hdf5":
            with location.file().open(buffered=False) as file, library.File(file, "r") as store:
                store.visititems(found.__setitem__)
                yield {name: each for name, each in found.items() if isinstance(each, library.Dataset)}
        else:
            store = library.open(str(location), mode="r", storage_options=None if location.local else options)
            is_array = isinstance(store, library.Array)
            found = {location.name: store} if is_array else dict(store.members(max_depth=None))
            yield {name: found[name] for name in sorted(found) if isinstance(found[name], library.Array)}
    except (Error, BrokenPipeError):
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise FormatError(f"{location} is damaged, or is not {kind} data ({error}).") from error
