"""How well the examples learn: runs over seeds, and curves from their TensorBoard logs."""
