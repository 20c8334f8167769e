"""Turns one call of a module into an ONNX graph, and knows for how long that graph is right.

`recorder` follows the call's ATen operations. `operators` and `layers` say each in ONNX, and
`rewrites` and `sampling` say the others in terms of those. From the `code` that ran, `reads` finds
the Python state that the call could read, which `watch` checks before each later call. `tracer`
puts these together.
"""
