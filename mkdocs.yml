site_name: jaxflow
# The README is the front page, and pages link to the examples, so the site is built from the whole tree.
docs_dir: .
exclude_docs: |
  /*
  !/README.md
  !/CHANGELOG.md
  !/docs/
  !/examples/
  !/assets/
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, {toc: {permalink: true}}]
plugins:
  - search
  - same-dir
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            filters: ["!^_", "!^tree_"]

nav:
  - README.md
  - Data:
      - docs/datasets.md
      - docs/randomness.md
      - docs/rows.md
      - docs/host-data.md
      - docs/files.md
      - docs/large-datasets.md
      - docs/sources.md
      - docs/preprocessing.md
      - docs/cntk.md
  - Text and images:
      - docs/language-models.md
      - docs/images.md
      - docs/photographs.md
  - Training:
      - docs/training.md
      - docs/models.md
      - docs/metrics.md
      - docs/checkpoints.md
      - docs/fine-tuning.md
  - Devices:
      - docs/parallel.md
      - docs/placement.md
      - docs/accelerators.md
  - Models as files:
      - docs/saving.md
      - docs/frozen-graphs.md
  - Reference:
      - docs/api.md
      - examples/README.md
      - docs/command-line.md
      - docs/formats.md
      - docs/migrating.md
      - docs/benchmarks.md
      - docs/architecture.md
      - CHANGELOG.md
