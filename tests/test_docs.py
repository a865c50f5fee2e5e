"""Every example in the README, the docs, the docstrings and examples/ runs."""

import doctest
import importlib
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxflow as jf
from jaxflow.cli import main

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), ROOT / "examples" / "README.md"]
# These need weights, text or photographs that may be absent, and have tests of their own.
TESTED_APART = {"fine_tune_photographs", "gpt2", "lora", "pretrain", "resnet", "segmentation", "wallpapers"}
SCRIPTS = [each for each in sorted((ROOT / "examples").glob("[!_]*.py")) if each.stem not in TESTED_APART]
MODULES = [
    found.name for found in pkgutil.walk_packages(jf.__path__, "jaxflow.") if "__main__" not in found.name
]


def blocks(page):
    return list(re.finditer(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def can_run(code):
    """False for code that needs Flax NNX, on a JAX release that breaks its import."""
    try:
        return "import nnx" not in code or bool(importlib.import_module("flax.nnx"))
    except ImportError:
        return False


def run_page(page):
    namespace = {"__name__": __name__}
    for block in filter(lambda block: can_run(block[1]), blocks(page)):
        lines_before = "\n" * block.string.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], page, "exec"), namespace)
    return namespace


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page != README], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


@pytest.mark.slow
def test_the_examples_of_the_readme_run(tmp_path):
    for name in "web", "code":
        (tmp_path / "corpus" / name).mkdir(parents=True)
        pq.write_table(pa.table({"text": [name * 100] * 30}), tmp_path / "corpus" / name / "0.parquet")

    def tokenize(rows):
        return jf.Ragged.from_list([[ord(letter) - ord("a") for letter in text] for text in rows["text"]])

    def make_model():
        return jf.Model(lambda table, inputs: table[inputs["tokens"]], jnp.zeros((28, 28)))

    run = run_page(README)["pretrain"](tmp_path / "corpus", tmp_path / "work", tokenize, make_model, 20)
    assert np.log(28) > run.logs["loss"][0] > run.logs["loss"][1]


@pytest.mark.slow
def test_the_cells_of_the_migration_tables_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs" / "migrating.md"
    cells = re.findall(r"\| `([^`]*)` \|$", page.read_text(), re.MULTILINE)
    assert len(cells) > 40
    exec("\n".join([blocks(page)[0][1], *cells]), {})


@pytest.mark.slow
def test_the_commands_of_the_command_line_page_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / "command-line.md").read_text()
    for line in re.search(r"```console\n(.*?)\n```", text, re.DOTALL)[1].splitlines():
        assert not main(line.split()[1:])
    assert len((tmp_path / "labels.csv").read_text().splitlines()) == 361


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


@pytest.mark.slow
def test_docstring_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jf": jf, "jax": jax, "jnp": jnp, "np": np, "optax": optax}
    results = [doctest.testmod(importlib.import_module(name), extraglobs=names) for name in MODULES]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_an_example_runs(script, tmp_path):
    if not can_run(script.read_text()):
        pytest.skip("Flax NNX does not import on this JAX")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MPLBACKEND": "agg"}
    done = subprocess.run(
        [sys.executable, script, "--quick"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
