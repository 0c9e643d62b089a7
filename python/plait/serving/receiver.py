"""The decode side."""

import math
import queue
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from plait.errors import PlaitError, Timeout, UsageError
from plait.serving.layers import dtype_named, put_together
from plait.serving.station import FORMAT, Message, Station, failure_in, failure_of

MOST_REQUESTS = 256  # On their way, or waiting to be received.
_MOST_PIECES = 65536
_Origin = tuple[int, int]  # A peer, and its number for a shipment.


@dataclass(frozen=True)
class Arrival:
    """This rank's share of a request's cache, and the tensors that were attached to it."""

    request: str
    cache: DynamicCache
    tensors: dict[str, Tensor]


class CacheReceiver(Station):
    """For one rank of a model that decodes. Making it runs the model once, so the `ranks` among
    which that is split make theirs together. Caches arrive in the background, from any number of
    senders that have its `address`. Any thread may use it."""

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        rank: int = 0,
        ranks: int = 1,
        name: str | None = None,
        reach: str = "host",
        timeout: float = 120,
    ) -> None:
        self._assemblies: dict[str, _Assembly] = {}  # Until they are received.
        self._origins: dict[_Origin, _Assembly] = {}  # Until they end.
        self._outcomes: dict[str, Arrival | PlaitError] = {}
        super().__init__(model, rank, ranks, name, reach, timeout)

    @property
    def address(self) -> str:
        return self._engine.address

    def receive(self, request: str | None = None, timeout: float | None = None) -> Arrival | None:
        """That request, or else the first to have ended. Raises its failure, which concerns no
        other. Returns None after `timeout` seconds, by default the receiver's."""

        def ended() -> list[str]:
            return [name for name in self._outcomes if request in (None, name)]

        patience = min(self._timeout if timeout is None else timeout, threading.TIMEOUT_MAX)
        with self._changed:
            self._changed.wait_for(lambda: ended() or self._is_closed, patience)
            if not (names := ended()):
                if self._is_closed:
                    raise UsageError("[cache] This receiver is closed.")
                return None
            del self._assemblies[names[0]]
            outcome = self._outcomes.pop(names[0])
        if isinstance(outcome, PlaitError):
            raise outcome
        return outcome

    def close(self) -> None:
        super().close()
        for assembly in list(self._assemblies.values()):
            assembly.thread.join(self._timeout)

    def _hear(self, peer: int, message: Message) -> None:
        origin = peer, message["serial"]
        with self._changed:
            if message["kind"] == "open" and (refusal := self._open(origin, message)):
                self._say_failure(*origin, refusal)
            elif assembly := self._origins.get(origin):
                assembly.inbox.put((origin, message))

    def _open(self, origin: _Origin, message: Message) -> PlaitError | None:
        if message["format"] != FORMAT:
            return UsageError("[cache] The decoder has another version of Plait. Run the same.")
        request, rank, name = str(message["request"]), message["rank"], self._engine.name
        if rank not in range(message["ranks"]):
            raise ValueError(rank)
        if (assembly := self._assemblies.get(request)) is None:
            if len(self._assemblies) >= MOST_REQUESTS and not self._forget_a_failure():
                return PlaitError(
                    f"[cache] Request {request!r} failed. {name!r} holds {MOST_REQUESTS} that it "
                    "has yet to receive, which is the limit. Ship it later, or to another decoder."
                )
            assembly = self._assemblies[request] = _Assembly(self, request, int(message["ranks"]))
        elif rank in assembly.origins or assembly.sources != message["ranks"]:
            return UsageError(
                f"[cache] {name!r} already has a request {request!r}. Give each its own name."
            )
        elif isinstance(outcome := self._outcomes.get(request), PlaitError):
            return outcome
        assembly.origins[rank], self._origins[origin] = origin, assembly
        return None

    def _forget_a_failure(self) -> bool:
        """The oldest. A caller that receives by name may never ask for a dead worker's request."""
        for request, outcome in self._outcomes.items():
            if isinstance(outcome, PlaitError):
                del self._outcomes[request], self._assemblies[request]
                return True
        return False

    def _lose(self, peer: int | None, error: PlaitError) -> None:
        with self._changed:
            for origin, assembly in self._origins.items():
                if peer in (None, origin[0]):
                    assembly.inbox.put((origin, error))

    def _settle(self, assembly: "_Assembly", outcome: Arrival | PlaitError) -> None:
        with self._changed:
            for origin in assembly.origins.values():
                self._origins.pop(origin, None)
                if isinstance(outcome, PlaitError):
                    self._say_failure(*origin, outcome)
            self._outcomes[assembly.request] = outcome
            self._changed.notify_all()


class _Assembly:
    """Reads one request's cache on a thread of its own, so that it holds up no other."""

    def __init__(self, receiver: CacheReceiver, request: str, sources: int) -> None:
        self.request, self.sources = request, sources
        self.origins: dict[int, _Origin] = {}
        self.inbox: queue.SimpleQueue[tuple[_Origin, Message | PlaitError]] = queue.SimpleQueue()
        self._receiver, self._form = receiver, receiver._form
        self._senders: dict[_Origin, Message] = {}  # Their openings.
        self._layers_of: dict[int, set[int]] = {}
        self._finished: set[int] = set()
        self._reads: list[Any] = []
        self._values: dict[int, dict[str, Any]] = {}
        self._tensors: list[dict[str, Tensor]] = [{} for _ in self._form.layers]
        self._attached: dict[str, Tensor] = {}
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def _run(self) -> None:
        outcome: Arrival | PlaitError
        try:
            outcome = self._assemble()
        except Exception as error:
            outcome = failure_of(self.request, error)
        self._tensors, self._attached, self._reads = [], {}, []
        self._receiver._settle(self, outcome)

    def _assemble(self) -> Arrival:
        while len(self._finished) < self.sources:
            origin, message = self._next()
            if isinstance(message, PlaitError):
                raise message
            if message["kind"] == "fail":
                raise failure_in(message)
            steps = {"open": self._open, "layer": self._read_layer, "finish": self._finish}
            steps[message["kind"]](origin, message)
        self._await_reads()
        # Once senders have heard it, this process may exit.
        for answer in [self._receiver._say(peer, "done", serial) for peer, serial in self._senders]:
            with suppress(PlaitError):  # The cache is here, whatever became of its sender.
                answer.wait()
        cache = self._form.new_cache()
        for index, layer in enumerate(cache.layers):
            put_together(layer, self._values[index], self._tensors[index])
        return Arrival(self.request, cache, self._attached)

    def _next(self) -> tuple[_Origin, Message | PlaitError]:
        timeout = self._receiver._timeout
        while True:
            try:
                return self.inbox.get(timeout=timeout)
            except queue.Empty:
                if not all(read.is_done() for read in self._reads):  # A notice may be behind them.
                    self._await_reads()
                    continue
            names = {each["rank"]: repr(each["name"]) for each in self._senders.values()}
            rank = next(each for each in range(self.sources) if each not in self._finished)
            raise Timeout(
                f"[cache] Waited {timeout:g} s for prefill rank {rank} of {self.sources}, "
                f"{names.get(rank, 'which has not begun')}. Check that it is not frozen."
            )

    def _await_reads(self) -> None:
        try:
            for read in self._reads:
                read.wait()
        except UsageError:  # A sender that withdraws its keys has said why.
            with suppress(queue.Empty):
                while isinstance(message := self.inbox.get(timeout=1)[1], dict):
                    if message["kind"] == "fail":
                        raise failure_in(message) from None
            raise
        self._reads.clear()

    def _open(self, origin: _Origin, message: Message) -> None:
        form, name = self._form, self._receiver._engine.name
        if difference := form.difference(message["facts"]):
            raise UsageError(
                f"[cache] {message['name']!r} and {name!r} have different models: {difference}. "
                "Load the same model on both, in the same dtype."
            )
        if message["to"] != [form.rank, form.ranks]:
            target, targets = message["to"]
            raise UsageError(
                f"[cache] It was shipped to rank {target} of {targets}, but {name!r} "
                f"is rank {form.rank} of {form.ranks}. Give the address of each rank, in order."
            )
        self._senders[origin], self._layers_of[message["rank"]] = message, set()

    def _read_layer(self, origin: _Origin, message: Message) -> None:
        source, index = self._senders[origin]["rank"], message["index"]
        values, models = self._form.layers[index]
        if index in self._layers_of[source] or message["values"].keys() != values.keys():
            raise ValueError(f"layer {index} came twice, or with other state than its model's")
        self._layers_of[source].add(index)
        self._values[index], pieces = message["values"], []
        for path, model in models.items():
            key, dtype, shape = message["tensors"][path]
            routes = self._form.routes(index, path, self.sources)
            own = [shape[0], model.shape[1], *shape[2:]] if routes else shape
            if path not in self._tensors[index]:
                self._tensors[index][path] = model.new_empty(own)
            tensor = self._tensors[index][path]
            if list(tensor.shape) != own or dtype_named(dtype) != model.dtype:
                raise UsageError(
                    f"[cache] Layer {index} of prefill rank {source} has {path} {dtype} {shape}, "
                    f"which do not fit {tensor.dtype} {list(tensor.shape)}. Give every rank the "
                    "same prompts, and run both models with the same autocast."
                )
            head_bytes = math.prod(shape[2:]) * tensor.element_size()
            pieces += [
                (tensor[row, to : to + count], key, (row * shape[1] + first) * head_bytes)
                for holder, first, to, count in routes or ()
                if holder == source
                for row in range(len(tensor))
            ]
            if routes is None and self._takes_wholes_from(source):
                pieces.append((tensor, key, 0))
        self._read(origin, pieces)

    def _finish(self, origin: _Origin, message: Message) -> None:
        source, device = self._senders[origin]["rank"], self._form.model.device
        if self._layers_of[source] != set(range(len(self._tensors))):
            raise ValueError(f"prefill rank {source} left out a layer")
        if self._takes_wholes_from(source):
            pieces = []
            for name, (key, dtype, shape) in message["tensors"].items():
                self._attached[name] = torch.empty(shape, dtype=dtype_named(dtype), device=device)
                pieces.append((self._attached[name], key, 0))
            self._read(origin, pieces)
        self._finished.add(source)

    def _takes_wholes_from(self, source: int) -> bool:
        return source == self._form.rank % self.sources

    def _read(self, origin: _Origin, pieces: list[tuple[Tensor, str, int]]) -> None:
        for first in range(0, len(pieces), _MOST_PIECES):
            some = pieces[first : first + _MOST_PIECES]
            self._reads.append(self._receiver._engine.read(origin[0], some))
