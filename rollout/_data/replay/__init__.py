"""`Replay`: a `ring` of linked rows, the `columns` that hold their data, and its `file`."""
