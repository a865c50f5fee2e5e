"""The folder behind `save` and `load`: Arrow shards and a manifest. docs/formats.md has the layout."""
