"""What compiling and exporting raise. It is here so that its import needs no ONNX Runtime."""

from rollout.errors import UsageError


class CompileError(UsageError):
    """A module does something that a graph cannot do. The message names it, and its line."""

    __module__ = "rollout.torch"
