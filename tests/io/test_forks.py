"""Forked processes share open files, so a reader must not rely on a file's position."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import gzip, io, os, zipfile
from PIL import Image
import jaxflow as jf

open("lines.gz", "wb").write(gzip.compress("".join(f"{n:0300}\\n" for n in range(5000)).encode()))
with zipfile.ZipFile("images.zip", "w") as archive:
    for n in range(250):
        Image.new("L", (99, 99), n).save(file := io.BytesIO(), "BMP")
        archive.writestr(f"{n}.bmp", file.getvalue())
lines = jf.io.read_text_lines("lines.gz")[::-2]
expected = list(lines.as_numpy_iterator())
decode = jf.io.image_map._read_member
decode("images.zip", "0.bmp")

def is_right():
    return all(list(lines.as_numpy_iterator(epoch=0)) == expected for _ in range(5)) and all(
        decode("images.zip", f"{n % 250}.bmp")[-2] == n % 250 for n in range(2000)
    )

children = []
for _ in range(3):
    children.append(os.fork() or os._exit(not is_right()))
assert [os.waitpid(child, 0)[1] for child in children] == [0, 0, 0]
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_children_read_gzipped_text_and_zip_archives(tmp_path):
    pytest.importorskip("PIL")
    subprocess.run([sys.executable, "-W", "ignore", "-c", SCRIPT], cwd=tmp_path, check=True, timeout=100)
