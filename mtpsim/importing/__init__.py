"""Other engines' figures, read into a run folder. What a source does not give stays empty: docs/servers.md."""
