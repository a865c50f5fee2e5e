"""Real photographs without a download: Debian's wallpapers, cut into a folder with a class for each picture.

They come with `apt-get install mate-backgrounds plasma-workspace-wallpapers`, whose copyright files credit them.
"""

from pathlib import Path

import numpy as np
from PIL import Image

PATTERNS = "backgrounds/mate/nature/*.jpg", "wallpapers/*/contents/images/2560x1600.jpg"


def find():
    """The path of each photograph, by its name."""
    paths = sorted(path for pattern in PATTERNS for path in Path("/usr/share").glob(pattern))
    return {path.parts[4] if "wallpapers" in path.parts else path.stem: path for path in paths}


def pieces(path, part, count, size, rng):
    """Windows of a photograph at `size`, (width, height). Those of "train" and of "test" share no pixel."""
    with Image.open(path) as file:
        file.draft("RGB", (4 * size[0], 4 * size[1]))
        whole = file.convert("RGB")
    for _ in range(count):
        # Of four upright strips, the third is for testing.
        strip, width = rng.choice([0, 1, 3] if part == "train" else [2]), whole.width / 4
        window = np.multiply(size, rng.uniform(0.6, 1) * width / size[0])
        corner = rng.uniform(0, (width, whole.height) - window) + np.array([strip * width, 0])
        yield whole.resize(size, Image.Resampling.LANCZOS, (*corner, *(corner + window)))


def require(count):
    """The first `count` photographs, or all if that is None."""
    if not (found := find()):
        raise SystemExit(f"Found no wallpapers, so give a folder of your own.\n{__doc__.splitlines()[2]}")
    return dict(list(found.items())[:count])
