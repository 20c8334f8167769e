"""`load`: opens a dataset, and reads its data only when asked."""

import os
import warnings
from collections.abc import Callable, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from rollout._data.episodes import Episodes
from rollout._data.transitions import Rollout
from rollout.dataset import manifest, spaces, tables, values
from rollout.dataset.errors import DamagedFile, DatasetWarning
from rollout.dataset.lives import Stored, lives
from rollout.dataset.manifest import Entry
from rollout.dataset.parts import PartReader

T = TypeVar("T")


def load(path: str | os.PathLike[str], *, skip_damaged: bool = False) -> "Dataset":
    """Open the dataset in the folder `path`, as it is now; a run may still be adding to it.

    Raises:
        DatasetError: There is no dataset that this version can read.
        DamagedFile: A file is missing or damaged; reading may also find that later. With
            `skip_damaged` it is a warning, and the rollouts that need the lost bytes are left out.
    """
    return Dataset(Path(path).absolute(), skip_damaged)


class Dataset:
    """`len` counts the transitions written. Iterating yields what each `write` was given.

    Every array that it yields is writable and the caller's.
    """

    def __init__(self, path: Path, skip_damaged: bool) -> None:
        self.path = path
        self.manifest = manifest.read(path)
        self._skip_damaged = skip_damaged
        self._origins: dict[int, int] = {}  # by run
        for part in self._parts():
            for damage in part.check(contents=False):
                self._report(damage)

    def __len__(self) -> int:
        return self.manifest.rows

    def __repr__(self) -> str:
        return f"<Dataset of {len(self)} transitions in {self.path}>"

    def __iter__(self) -> Iterator[Rollout | Any]:
        """With roles, dicts by role. Only the files say which, so the type leaves that open."""
        for _, by_role in self._read(self._stored, [role.name for role in self.manifest.roles]):
            rollouts = {role: stored.data for role, stored in by_role.items()}
            yield rollouts.get(None, rollouts)

    @property
    def roles(self) -> list[str]:
        """Empty if the pool had none."""
        return [role.name for role in self.manifest.roles if role.name is not None]

    @property
    def configs(self) -> list[dict[str, Any]]:
        """The config that each run gave its `Writer`."""
        return [values.decode(run.config) for run in self.manifest.runs]

    @property
    def config(self) -> dict[str, Any]:
        """The first of `configs`."""
        return self.configs[0]

    @property
    def observation_space(self) -> Any:
        """That of one row, or with roles a dict of them.

        A subclass of a standard space comes back as that space, and any other as a `StandIn`.
        """
        return self._spaces("observation_space")

    @property
    def action_space(self) -> Any:
        """The same for actions."""
        return self._spaces("action_space")

    @property
    def state_space(self) -> Any:
        """That of the global states, if the writer was given one."""
        return self._spaces("state_space")

    def episodes(self, role: str | None = None, *, partial: bool = False) -> Iterator[Rollout]:
        """A `Rollout` for each life that is here from its reset to its own end, as they ended.

        With `partial`, also what there is of the others, so that every row comes exactly once.
        `role` must be one of `roles` if there are any, or it raises `ValueError`.

        A life's `t` counts from the start of the rollout in which it began. Only the lives under
        way are held in memory.
        """
        runs = groupby(self._read(self._stored, self._only(role)), itemgetter(0))
        found = (life for _, run in runs for life in lives(data[role] for _, data in run))
        return (life for life in found if partial or _is_whole(life))

    def results(self, role: str | None = None) -> Iterator[Episodes]:
        """The `episodes` of each rollout (returns, lengths, final infos), without reading steps."""
        return (by_role[role] for _, by_role in self._read(_results, self._only(role)))

    def verify(self) -> list[DamagedFile]:
        """Read every byte, and list the files that are not as they were written."""
        return [damage for part in self._parts() for damage in part.check(contents=True)]

    def _parts(self) -> Iterator[PartReader]:
        return (PartReader(self.path, part) for part in self.manifest.parts)

    def _only(self, role: str | None) -> list[str | None]:
        if role not in self.roles and (self.roles or role is not None):
            expected = f"one of the roles {self.roles}" if self.roles else "no role"
            raise ValueError(f"expected {expected}, found {role!r}")
        return [role]

    def _read(
        self, build: Callable[[PartReader, Entry], T], roles: list[Any]
    ) -> Iterator[tuple[int, dict[str | None, T]]]:
        """For each write that has any of the roles: its run, and what `build` makes of each."""
        for part in self._parts():
            try:
                writes = part.writes()
            except DamagedFile as damage:
                self._report(damage)
                continue
            for entries in writes:
                try:
                    built = {e.role: build(part, e) for e in entries if e.role in roles}
                except DamagedFile as damage:
                    self._report(damage)
                    continue
                if built:
                    yield part.part.run, built

    def _stored(self, part: PartReader, entry: Entry) -> Stored:
        steps, tails, episodes = map(part.batch, (entry.steps, entry.tails, entry.episodes))
        clock = int(entry.clock, 16)
        # Without origins in its tails, a run counts as one pool. Its first clock is random.
        origin = self._origins.setdefault(part.part.run, clock % 2**63)
        data = tables.to_rollout(steps, tails, episodes, clock, entry.moves, origin)
        schemas = steps.schema.metadata, tails.schema.metadata
        return Stored(data, schemas, steps.nbytes / max(len(data), 1))

    def _report(self, damage: DamagedFile) -> None:
        if not self._skip_damaged:
            raise damage
        warnings.warn(f"{damage}; skipping what it held", DatasetWarning, stacklevel=3)

    def _spaces(self, key: str) -> Any:
        roles = self.manifest.roles
        found = {role.name: spaces.rebuild(values.decode(getattr(role, key))) for role in roles}
        return found if self.roles else found.get(None)


def _results(part: PartReader, entry: Entry) -> Episodes:
    return tables.to_episodes(part.batch(entry.episodes))


def _is_whole(life: Rollout) -> bool:
    """Whether it starts at a reset and ends by itself."""
    return life.step[0] == 0 and len(life.episodes) == 1
