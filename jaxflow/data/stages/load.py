"""`load`: the elements that `save` wrote."""

import jax

from jaxflow.core.aliases import ElementSpec
from jaxflow.core.errors import ArgumentError, shown
from jaxflow.core.pytree import pytree
from jaxflow.core.spec import Spec
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.protocol.traits import Traits
from jaxflow.data.saved.shards.columns import columns_of
from jaxflow.data.saved.shards.folder import Folder
from jaxflow.data.saved.shards.manifest import Manifest
from jaxflow.data.saved.structure import structure_from
from jaxflow.data.sources.columns import Columns


@pytree
class Loaded(Columns):
    name = "load"
    traits = Traits.of([], "a saved dataset")


def loaded(folder: Folder, manifest: Manifest, skeleton: ElementSpec = None) -> Stage:
    """`skeleton` is a pytree with the structure to give the elements, in place of the stored one."""
    structure = jax.tree.structure(structure_from(manifest.structure) if skeleton is None else skeleton)
    return Loaded(structure.unflatten(columns_of(folder.location, manifest)))


def loaded_as(folder: Folder, element_spec: ElementSpec) -> Stage:
    manifest = folder.manifest()
    given = jax.tree.leaves(element_spec)
    if element_spec is not None and (
        len(given) != len(manifest.specs) or not all(map(_fits, manifest.specs, given))
    ):
        stored = jax.tree.structure(structure_from(manifest.structure)).unflatten(manifest.specs)
        raise ArgumentError(
            f"load() was given element_spec={shown(element_spec)}, but {folder} holds {stored}."
        )
    return loaded(folder, manifest, element_spec)


def _fits(stored: Spec, given: object) -> bool:
    return (
        isinstance(given, Spec)
        and (given.dtype, len(given.shape)) == (stored.dtype, len(stored.shape))
        and all(size in (None, actual) for size, actual in zip(given.shape, stored.shape, strict=True))
    )
