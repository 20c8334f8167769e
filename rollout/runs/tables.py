"""From TOML text and `key=value` settings to typed tables, with errors that name key and fix."""

import ast
import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec

from rollout.errors import ConfigError
from rollout.runs.factories import guess

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Each field is a table, a list of tables, or a type whose `Meta` has a description."""


def read(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text("utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise ConfigError(error.strerror) from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"expected UTF-8 text; save the file as that ({error})") from None
    except tomllib.TOMLDecodeError as error:
        # With repr, which shows what looks like a space and is none.
        place, lines = re.search(r"at line (\d+), column \d+\)$", str(error)), text.split("\n")
        line = f" in {lines[int(place[1]) - 1]!r}" if place else ""
        raise ConfigError(f"this is not valid TOML: {error}{line}") from None


def assign(document: dict[str, Any], setting: str) -> str:
    """Apply one `a.b=value`, in which a number selects from a list. Returns the key."""
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not (key and equals):
        raise ConfigError(f"expected a setting such as pool.num_envs=128, found {setting!r}")
    *parents, last = key.split(".")
    value = _value(key, text)
    holder: Any = document
    try:
        for name in parents:
            holder = holder[int(name)] if isinstance(holder, list) else holder.setdefault(name, {})
        holder[int(last) if isinstance(holder, list) else last] = value
    except (AttributeError, IndexError, TypeError, ValueError):
        raise ConfigError(f"cannot set {key}: expected a table, found {show(holder)}") from None
    return key


def convert(document: dict[str, Any], root: type[Table]) -> Any:
    return _convert(document, root, "", list(_keys(root, "")))


def show(value: Any) -> str:
    """A value much as TOML spells it."""
    return json.dumps(value, ensure_ascii=False, default=str)


def _value(key: str, text: str) -> Any:
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    with suppress(SyntaxError, TypeError, ValueError):  # as text, False would be true
        return ast.literal_eval(text)
    if text.startswith(("[", "{", '"', "'")):
        raise ConfigError(f"cannot set {key}: expected a TOML value, found {text}")
    return text


def _convert(value: Any, annotation: Any, key: str, known: list[str]) -> Any:
    kind = _required(annotation)
    if get_origin(kind) is Annotated:
        return _leaf(value, kind, key)
    if get_origin(kind) is list:
        if not isinstance(value, list):
            raise ConfigError(f"expected {key} to be a list of tables, found {show(value)}")
        return [_convert(v, get_args(kind)[0], f"{key}.{at}", known) for at, v in enumerate(value)]
    fields = _fields(kind)
    if not isinstance(value, dict):
        takes = f"a table with keys from {', '.join(fields)}"
        raise ConfigError(f"expected {key} to be {takes}, found {show(value)}")
    prefix = key and f"{key}."
    for name in value:
        if name not in fields:
            raise ConfigError(f"unknown key {prefix}{name}{_advice(name, key, fields, known)}")
    given = {
        name: _convert(part, fields[name].type, prefix + name, known)
        for name, part in value.items()
        if part is not None
    }
    for name, field in fields.items():
        if field.required and name not in given:
            line = f"a line {name} = ... under [{key}]" if key else f"the table [{name}]"
            raise ConfigError(f"{prefix}{name} is missing; add {line}")
    return kind(**given)


def _leaf(value: Any, kind: Any, key: str) -> Any:
    base, meta = get_args(kind)
    whole = base is int and isinstance(value, float) and value.is_integer()  # such as 1e6
    with suppress(msgspec.ValidationError):
        return msgspec.convert(int(value) if whole else value, kind)
    fix = ""
    with suppress(msgspec.ValidationError):
        meant = msgspec.convert(str(value) if base is str else value, kind, strict=False)
        fix = f"; write {key.rpartition('.')[2]} = {show(meant)}"
    raise ConfigError(f"expected {key} to be {meta.description}, found {show(value)}{fix}")


def _advice(name: str, table: str, fields: dict[str, Any], known: list[str]) -> str:
    for key in known:
        home, _, leaf = key.rpartition(".")
        if leaf == name:
            return f"; move it {f'under [{home}]' if home else 'to the top, above all tables'}"
    listing = f"; {table or 'the top level'} takes {', '.join(fields)}"
    return guess(name.lower(), fields) or listing


def _keys(table: Any, prefix: str) -> Iterator[str]:
    for name, field in _fields(table).items():
        yield prefix + name
        kind = _required(field.type)
        if get_origin(kind) is None:
            yield from _keys(kind, f"{prefix}{name}.")


def _fields(table: Any) -> dict[str, Any]:
    """Those that a file may set: all but plain strings, which the program fills in."""
    return {field.name: field for field in msgspec.structs.fields(table) if field.type is not str}


def _required(annotation: Any) -> Any:
    if get_origin(annotation) in (Union, UnionType):
        return next(kind for kind in get_args(annotation) if kind is not NoneType)
    return annotation
