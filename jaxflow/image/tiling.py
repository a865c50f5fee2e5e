"""Laying a batch out as one picture."""

import jax
import jax.numpy as jnp

from jaxflow.core.aliases import Array
from jaxflow.core.arguments import integer
from jaxflow.core.errors import DataError
from jaxflow.image.arguments import Fill, fill_pixel


def grid(images: Array, *, columns: int = 8, padding: int = 2, fill_value: Fill = 0) -> jax.Array:
    """A batch of images as one, row by row, with at most `columns` in a row. The dtype is kept.

    `padding` pixels of `fill_value` lie between the images and around them.

    Examples:
        >>> jf.image.grid(jnp.zeros((6, 10, 10, 3), jnp.uint8), columns=4).shape
        (26, 50, 3)
    """
    images, gap = jnp.asarray(images), integer(padding, "padding", 0)
    if images.ndim not in (3, 4) or not images.size:
        raise DataError(
            f"grid takes a batch, [count, height, width] or [count, height, width, channels], not {images.shape}."
        )
    tiles = images.reshape(*images.shape[:3], -1)
    count, height, width, depth = tiles.shape
    across = min(integer(columns, "columns", 1), count)
    down, fill = -(-count // across), fill_pixel(fill_value, tiles, "grid")
    cells = jnp.broadcast_to(fill, (down * across, gap + height, gap + width, depth))
    cells = cells.at[:count, gap:, gap:].set(tiles).reshape(down, across, gap + height, -1).swapaxes(1, 2)
    shape = down * (gap + height), across * (gap + width)
    sheet = jnp.broadcast_to(fill, (shape[0] + gap, shape[1] + gap, depth))
    sheet = sheet.at[: shape[0], : shape[1]].set(cells.reshape(*shape, depth))
    return sheet if images.ndim == 4 else sheet[..., 0]
