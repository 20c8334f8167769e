"""A `Rollout` as three Arrow record batches: its steps, its tails and its episodes."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from rollout._data.batch import Infos
from rollout._data.episodes import Episodes
from rollout._data.scores import scores_of
from rollout._data.snapshots import containers_of, restored, snapshot
from rollout._data.tails import Tails
from rollout._data.transitions import Rollout
from rollout.dataset.columns import Column, from_arrow, from_json, json_column, to_arrow
from rollout.dataset.errors import DatasetError, DatasetWarning
from rollout.dataset.values import Encoder, StandIn

TABLES = ("steps", "tails", "episodes")
# A dataset with stand-ins for these would be useless.
_ESSENTIAL = ("obs", "next_obs", "env_next_obs", "action", "reward", "global_states")


class Snapshot:
    """A rollout on its way to disk. Infos are immutable bytes, so they are converted only later."""

    def __init__(self, data: Rollout, copy: bool) -> None:
        steps = data.__getstate__()
        del steps["containers"]  # a pickle; the state is stored inside them instead
        self.rows, self.clock = len(data), steps.pop("clock")
        self.moves = dict(steps.pop("moves", {}))
        self.nbytes = 0
        self._copy = copy
        self._stand_ins: dict[tuple[str, str], None] = {}
        tails, episodes = steps.pop("ends")
        last, state = data.next_row < 0, restored(data.containers, tails.state)
        # With these, other readers can join a tail to its step.
        keys = {"life": data.life[last], "step": data.step[last] + 1}
        self._tables = {
            "steps": self._table(steps, len(data)),
            "tails": self._table(keys | vars(tails) | {"state": state}, len(tails)),
            "episodes": self._table(vars(episodes), len(episodes)),
        }
        for column, kind in self._stand_ins:
            if column in _ESSENTIAL:
                raise DatasetError(
                    f"{column} holds a {kind}, which a dataset cannot store: expected numbers, "
                    "text, arrays and plain containers, or a type given to rollout.register_codec"
                )

    def batches(self) -> dict[str, pa.RecordBatch]:
        batches = {}
        for table, pending in self._tables.items():
            columns = {name: item() if callable(item) else item for name, item in pending.items()}
            forms = msgspec.json.encode({name: form for name, (_, form) in columns.items()})
            arrays = [array for array, _ in columns.values()]
            batches[table] = pa.record_batch(arrays, list(columns), metadata={"rollout": forms})
        return batches

    def warn(self, known: set[tuple[str, str]]) -> None:
        """Tell of the stand-ins that are not yet `known`."""
        for column, kind in self._stand_ins.keys() - known:
            known.add((column, kind))
            message = f"a {kind} in {column} is stored as a StandIn; register_codec would keep it"
            warnings.warn(message, DatasetWarning, stacklevel=1)

    def _table(self, table: dict[str, Any], rows: int) -> dict[str, Column | Callable[[], Column]]:
        columns: dict[str, Column | Callable[[], Column]] = {}
        for name, data in table.items():
            encode = Encoder(partial(_note, self._stand_ins, name))
            if isinstance(data, Infos):
                columns[name] = partial(_infos_column, list(data.blobs), encode)
                self.nbytes += sum(map(len, data.blobs))
                continue
            if name == "agent_ids":
                array, form = json_column(list(data), encode)
            else:
                array, form = to_arrow(data, rows, encode, name)
            # Arrow's allocator reuses its pages, where a copy by NumPy would fault in new ones.
            columns[name] = pa.concat_arrays([array]) if self._copy else array, form
            self.nbytes += array.get_total_buffer_size()
        return columns


def to_rollout(
    steps: pa.RecordBatch,
    tails: pa.RecordBatch,
    episodes: pa.RecordBatch,
    clock: int,
    moves: dict[int, int],
    origin: int,
) -> Rollout:
    """`origin` is for tails that have none of their own."""
    columns: dict[str, Any] = {"origin": origin} | _columns_with_infos(tails)
    del columns["life"], columns["step"]
    if containers := containers_of(columns["state"]):
        columns["state"] = snapshot(columns["state"], tails.num_rows, "state", is_state=True)
    ends = Tails(**columns), to_episodes(episodes)
    data = Rollout.__new__(Rollout)
    data.__setstate__(_columns(steps) | {"ends": ends, "clock": clock, "moves": moves})
    data.containers = containers
    return data


def to_episodes(batch: pa.RecordBatch) -> Episodes:
    columns = _columns_with_infos(batch)
    if "scores" not in columns:  # format version 1
        columns["scores"] = scores_of(columns["returns"], columns["infos"], None)
        columns["row"] = np.full(len(batch), -1)
    return Episodes(**columns)


def _columns(batch: pa.RecordBatch, but: str = "") -> dict[str, Any]:
    forms = msgspec.json.decode(batch.schema.metadata[b"rollout"])
    return {name: from_arrow(batch[name], form) for name, form in forms.items() if name != but}


def _columns_with_infos(batch: pa.RecordBatch) -> dict[str, Any]:
    texts = batch["infos"].to_pylist()
    distinct = dict.fromkeys(texts)
    blobs = dict(zip(distinct, Infos.of(from_json(distinct)).blobs, strict=True))
    return _columns(batch, but="infos") | {"infos": Infos([blobs[text] for text in texts])}


def _note(stand_ins: dict[tuple[str, str], None], column: str, kind: str) -> None:
    stand_ins[column, kind] = None


def _infos_column(blobs: list[bytes], encode: Encoder) -> Column:
    """Most infos are empty or alike, so each distinct one is converted once."""
    infos = {blob: _info(blob, encode) for blob in dict.fromkeys(blobs)}
    return json_column(list(map(infos.get, blobs)), encode)


def _info(blob: bytes, encode: Encoder) -> dict[str, Any]:
    try:
        return Infos([blob])[0]
    except Exception as error:  # it holds an object that only its worker can unpickle
        encode.on_stand_in("dict that cannot be unpickled")
        return {"unreadable": StandIn("builtins.dict", repr(error))}
