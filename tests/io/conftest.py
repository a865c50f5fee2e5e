import random

import pytest


@pytest.fixture
def mutations():
    """Seeded damage: changed, added, removed and cut bytes."""

    def mutate(content, count, alphabet=bytes(range(256))):
        draw = random.Random(0)
        for _ in range(count):
            damaged = bytearray(content)
            for _ in range(draw.randint(1, 3)):
                at = draw.randrange(len(damaged) + 1)
                width = draw.choice([0, 1, 1, 1, 1, 2, len(damaged)])
                damaged[at : at + width] = draw.choices(alphabet, k=draw.choice([0, 1, 1, 1]))
            yield bytes(damaged)

    return mutate


@pytest.fixture
def file_of(tmp_path):
    def write(content, name="data"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write
