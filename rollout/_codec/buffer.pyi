from typing_extensions import disjoint_base

@disjoint_base
class Writer: ...

class Buffer(Writer): ...

__pyx_capi__: dict[str, object]
