from typing_extensions import disjoint_base

@disjoint_base
class Observations: ...

__pyx_capi__: dict[str, object]
