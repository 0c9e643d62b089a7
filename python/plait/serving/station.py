"""An engine and a thread that hears its notices, which are JSON.

The sender says "open", "layer" for each layer, and "finish". The last two give keys, with which the
receiver reads what it needs. That answers "done". Either may say "fail" instead.
"""

import atexit
import json
import re
import threading
from contextlib import suppress
from typing import Any, Self

from transformers import PreTrainedModel

from plait.errors import PeerLost, PlaitError, Timeout, UsageError
from plait.serving.layers import CacheForm
from plait.transfer import Engine

FORMAT = 1
Message = dict[str, Any]
_ERRORS = {each.__name__: each for each in (UsageError, PeerLost, Timeout, PlaitError)}


def failure_of(request: str, error: BaseException) -> PlaitError:
    """The same kind of error, about that request."""
    start = f"[cache] Request {request!r} failed. "
    if isinstance(error, PlaitError):
        return type(error)(start + re.sub(r"^\[\w+\] ", "", str(error).removeprefix(start)))
    return PlaitError(f"{start}{type(error).__name__}: {error}")


def failure_in(message: Message) -> PlaitError:
    return _ERRORS.get(str(message.get("error")), PlaitError)(str(message.get("text")))


class Station:
    def __init__(
        self,
        model: PreTrainedModel,
        rank: int,
        ranks: int,
        name: str | None,
        reach: str,
        timeout: float,
    ) -> None:
        self._form = CacheForm(model, rank, ranks)
        self._timeout = min(timeout, threading.TIMEOUT_MAX / 2)
        self._engine = Engine(name, reach=reach, timeout=timeout)
        self._changed = threading.Condition()
        self._is_closed = False
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        atexit.register(self.close)

    def close(self) -> None:
        """Fails the requests under way."""
        atexit.unregister(self.close)
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._engine.close()
        self._listener.join(self._timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _hear(self, peer: int, message: Message) -> None:
        raise NotImplementedError

    def _lose(self, peer: int | None, error: PlaitError) -> None:
        """None stands for all peers."""
        raise NotImplementedError

    def _tick(self) -> None:
        """After each notice, and at least once a second."""

    def _say(self, peer: int, kind: str, serial: int, **fields: object) -> Any:
        """A failure here also ends the connection, or leaves the other side to time out."""
        return self._engine.notify(peer, json.dumps({"kind": kind, "serial": serial, **fields}))

    def _say_failure(self, peer: int, serial: int, error: PlaitError) -> None:
        with suppress(UsageError):  # The engine is closed, which tells the peer as much.
            self._say(peer, "fail", serial, error=type(error).__name__, text=str(error)[:4000])

    def _listen(self) -> None:
        while True:
            try:
                if notice := self._engine.receive(1):
                    self._take(*notice)
                self._tick()
            except UsageError as closed:
                self._lose(None, closed)
                return

    def _take(self, peer: int, notice: bytes) -> None:
        if notice:
            try:
                self._hear(peer, json.loads(notice))
            except Exception:
                self._engine.disconnect(peer)  # It speaks some other language.
            return
        try:
            self._engine.check(peer)
        except PlaitError as error:
            self._lose(peer, error)
