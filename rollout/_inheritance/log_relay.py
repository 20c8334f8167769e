"""Hands the log records of workers to the caller's own handlers.

So a file rotates in one process, and handlers that need a thread or a connection work.
"""

import contextlib
import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from rollout._codec.pickling import Packed

_SIMPLE = str, int, float, bool, type(None)


class LoggerState(NamedTuple):
    name: str
    level: int
    propagate: bool
    disabled: bool
    relay_level: int | None  # the lowest of its handlers', if it has any


class LoggingState(NamedTuple):
    loggers: list[LoggerState]
    disabled_up_to: int


class Logged(NamedTuple):
    logger: str
    fields: dict[str, Any]  # of the record, with the repr of each of `objects`
    objects: dict[str, Packed]
    handled: list[str]  # the repr of each handler that the logger has in the worker


def export() -> LoggingState:
    states = []
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        # A library that has its own class of logger must be the first to ask for it.
        if type(logger) in (logging.Logger, logging.RootLogger):
            assert isinstance(logger, logging.Logger)
            levels = [h.level for h in logger.handlers if not isinstance(h, logging.NullHandler)]
            state = logger.level, logger.propagate, logger.disabled, min(levels, default=None)
            if state != (logging.NOTSET, True, False, None):
                states.append(LoggerState(logger.name, *state))
    return LoggingState(states, logging.root.manager.disable)


def install(state: LoggingState, send: Callable[[Logged], None]) -> None:
    logging.disable(state.disabled_up_to)
    for name, level, propagate, disabled, relay_level in state.loggers:
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.propagate, logger.disabled = propagate, disabled
        if relay_level is not None:
            logger.handlers = [_Relay(logger, relay_level, send)]


def deliver(logged: Logged) -> None:
    """In the caller."""
    record = logging.makeLogRecord(logged.fields)
    record.levelname = logging.getLevelName(record.levelno)
    for name, packed in logged.objects.items():
        with contextlib.suppress(Exception):  # its repr stays
            setattr(record, name, packed.unpack())
    for handler in logging.getLogger(logged.logger).handlers:
        if record.levelno >= handler.level and repr(handler) not in logged.handled:
            handler.handle(record)


class _Relay(logging.Handler):
    def __init__(self, logger: logging.Logger, level: int, send: Callable[[Logged], None]) -> None:
        super().__init__(level)
        self._logger = logger
        self._send = send
        self._worker = os.getpid()
        self._inherited = logger.handlers

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if os.getpid() == self._worker:
                self._send(self._message(record))
            else:  # a process that an env has forked, which must not write to the ring
                for handler in self._inherited or filter(None, [logging.lastResort]):
                    if record.levelno >= handler.level:
                        handler.handle(record)
        except Exception:
            self.handleError(record)

    def _message(self, record: logging.LogRecord) -> Logged:
        self.format(record)  # works out `message` and `exc_text`
        fields: dict[str, Any] = vars(record) | {"msg": record.message}
        fields |= {"args": None, "exc_info": None}
        objects = {}
        for name, value in fields.items():
            if type(value) not in _SIMPLE:
                fields[name] = repr(value)
                with contextlib.suppress(Exception):
                    objects[name] = Packed(value)
        # An import in the worker may have added the handler that it added in the caller.
        handled = [repr(handler) for handler in self._logger.handlers if handler is not self]
        return Logged(self._logger.name, fields, objects, handled)
