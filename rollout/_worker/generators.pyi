from typing import final

@final
class Generators:
    def swap(self) -> None: ...
