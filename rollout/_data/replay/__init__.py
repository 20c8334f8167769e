"""`Replay`: its `store` has a `ring` of linked rows, and `columns` that hold their data."""
