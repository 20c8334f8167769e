"""Jobs that save and restore an env's place in a run. They get its slot, not only its driver."""

from typing import Any, NamedTuple

from rollout._inheritance.import_hooks import after_import
from rollout._protocol.seeds import Seeds, seed_global_generators


def seed_worker(seed: int, inline: bool = False) -> None:
    """Inline, torch's generator is the caller's."""
    seed_global_generators(seed)
    if not inline:
        after_import("torch", lambda torch: torch.manual_seed(seed))


class Reseed(NamedTuple):
    """Make the env's next reset like the first of a new worker."""

    seed: int | None
    first_life: int
    worker_seed: int
    inline: bool

    @classmethod
    def of(cls, seeds: Seeds, env_id: int, inline: bool) -> "Reseed":
        first_life, worker_seed = seeds.first_life(env_id, 0), seeds.for_worker(env_id, 0)
        return cls(seeds.for_env(env_id), first_life, worker_seed, inline)

    def on_slot(self, slot: Any) -> None:
        slot.seed, slot.next_life, slot.started = self.seed, self.first_life, False
        if slot.index == 0:
            seed_worker(self.worker_seed, self.inline)
