"""What `cache` leaves in a pipeline."""

from functools import cached_property

from jaxflow.data.protocol.stage import Unary, pytree, static


@pytree
class Cached(Unary):
    """Stored elements. Later stages draw as they would have drawn without the cache."""

    upstream_depth: int = static()
    upstream_salt: tuple[int, ...] = static()

    name = "cache"

    @cached_property
    def depth(self) -> int:
        return self.upstream_depth

    @cached_property
    def salt(self) -> tuple[int, ...]:
        return self.upstream_salt
