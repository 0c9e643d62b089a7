"""The prefill side."""

import inspect
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from plait.errors import PlaitError, Timeout, UsageError
from plait.serving.layers import ATTENTION_KINDS, BY_HEAD, name_of, take_apart
from plait.serving.station import FORMAT, Message, Station, failure_in, failure_of

_UPDATES = ("update", "update_conv_state", "update_recurrent_state")


class CacheSender(Station):
    """For one rank of a model that prefills. Making it runs the model once, so the `ranks` among
    which that is split make theirs together. Any thread may use it."""

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        rank: int = 0,
        ranks: int = 1,
        name: str | None = None,
        timeout: float = 120,
    ) -> None:
        self._peers: dict[str, int] = {}
        self._shipments: dict[int, Shipment] = {}
        self._serials = itertools.count()
        super().__init__(model, rank, ranks, name, "host", timeout)

    def ship(
        self, request: str, decoder: str | Sequence[str], cache: DynamicCache | None = None
    ) -> "Shipment":
        """`decoder` is a receiver's address, or that of each of its ranks in order, and `request`
        a name that no other request there has. `cache` may hold the start of the prompt."""
        addresses = [decoder] if isinstance(decoder, str) else list(decoder)
        if not addresses or not isinstance(request, str):
            raise UsageError("[cache] A shipment needs a string for a name, and an address.")
        cache = self._form.new_cache() if cache is None else cache
        self._form.check(cache)
        if len(set(addresses)) < len(addresses):
            raise UsageError("[cache] An address comes twice. Give that of each rank, in order.")
        return Shipment(self, request, [self._connect(each) for each in addresses], cache)

    def _connect(self, address: str) -> int:
        if known := self._peers.get(address):
            with suppress(PlaitError):
                self._engine.check(known)
                return known
        peer = self._engine.connect(address)
        with self._changed:
            if self._peers.get(address) in (None, known):
                self._peers[address] = peer
            else:  # Another thread was quicker.
                self._engine.disconnect(peer)
            return self._peers[address]

    def _hear(self, peer: int, message: Message) -> None:
        with self._changed:
            shipment = self._shipments.get(message["serial"])
            if shipment and peer in shipment._waiting:
                shipment._waiting.remove(peer)
                if message["kind"] != "done":
                    shipment._end(failure_in(message))
                elif not shipment._waiting:
                    shipment._end(None)

    def _lose(self, peer: int | None, error: PlaitError) -> None:
        with self._changed:
            self._peers = {address: each for address, each in self._peers.items() if each != peer}
            for shipment in list(self._shipments.values()):
                if peer is None or peer in shipment._waiting:
                    shipment._end(failure_of(shipment.request, error))

    def _tick(self) -> None:
        with self._changed:
            for shipment in list(self._shipments.values()):
                shipment._expire()


class Shipment:
    """One request on its way. Inside `with`, run the model once on `cache`: each layer leaves as
    soon as it is complete. After the block the model may go on with the cache, but nothing may
    write into its keys and values until the shipment is done.

    What goes wrong on the way is raised by `wait`, and never inside the model.
    """

    def __init__(
        self, sender: CacheSender, request: str, peers: list[int], cache: DynamicCache
    ) -> None:
        self.request, self.cache = request, cache
        self._sender, self._peers, self._serial = sender, peers, next(sender._serials)
        self._titles = {peer: sender._engine.check(peer) for peer in peers}
        self._waiting: list[int] = []
        self._keys: list[str] = []
        self._attached: dict[str, Tensor] = {}
        self._touched: int | None = None
        self._shipped: dict[int, dict[str, Tensor]] = {}
        self._deadline: float | None = None
        self._is_entered, self._ended = False, threading.Event()
        self._error: PlaitError | None = None

    def attach(self, **tensors: Tensor) -> None:
        """They arrive with the cache, as the tokens so far and their mask should."""
        if self._deadline is not None or not all(isinstance(x, Tensor) for x in tensors.values()):
            raise UsageError("[cache] Attach only tensors, and before the `with` block ends.")
        self._attached |= {name: each.detach().clone() for name, each in tensors.items()}

    def is_done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._ended.is_set()

    def wait(self) -> None:
        """Until every rank of the decoder has its share."""
        if self._deadline is None:
            raise UsageError("[cache] Wait for a shipment after its `with` block.")
        while not self._ended.wait(self._deadline - time.monotonic()):
            self._expire()
        if self._error:
            raise self._error

    def __enter__(self) -> Self:
        sender, form = self._sender, self._sender._form
        if self._is_entered:
            raise UsageError("[cache] A shipment has one `with` block. Make another.")
        self._is_entered = True
        opening = {"format": FORMAT, "request": self.request, "name": sender._engine.name}
        opening |= {"rank": form.rank, "ranks": form.ranks, "facts": form.facts}
        with sender._changed:
            self._waiting, sender._shipments[self._serial] = list(self._peers), self
            for target, peer in enumerate(self._peers):
                sender._say(peer, "open", self._serial, to=[target, len(self._peers)], **opening)
                try:
                    sender._engine.check(peer)
                except PlaitError as error:
                    self._end(failure_of(self.request, error))
                    break
        for name in filter(partial(hasattr, self.cache), _UPDATES):
            update = getattr(self.cache, name)
            place = list(inspect.signature(update).parameters).index("layer_idx")
            setattr(self.cache, name, partial(self._update, update, place))
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        for name in _UPDATES:
            vars(self.cache).pop(name, None)
        self._deadline = time.monotonic() + self._sender._timeout
        try:
            if error is None:
                self._finish()
        except BaseException as own:
            error = own
            raise
        finally:
            if error is not None:
                self._end(failure_of(self.request, error))

    def _update(self, update: Callable[..., Any], place: int, *given: Any, **named: Any) -> Any:
        index = given[place] if place < len(given) else named["layer_idx"]
        if index in self._shipped:
            raise self._changed_later(index)
        if self._touched not in (None, index, *self._shipped):
            self._ship_layer(self._touched)  # type: ignore[arg-type]
        self._touched, result = index, update(*given, **named)
        if type(self.cache.layers[index]).__name__ in ATTENTION_KINDS:
            self._ship_layer(index)
        return result

    def _changed_later(self, index: int) -> UsageError:
        return UsageError(
            f"[cache] Layer {index} changed after it had left. Run the model once in a shipment, "
            "as `generate` does with max_new_tokens=1, and give `ship` the cache of earlier runs."
        )

    def _ship_layer(self, index: int) -> None:
        values, tensors = take_apart(self.cache.layers[index])
        if tensors.keys() != self._sender._form.layers[index][1].keys():
            raise UsageError(
                f"[cache] Layer {index} was not filled. Run the model on the shipment's `cache` "
                "inside its `with` block."
            )
        self._shipped[index] = tensors
        # A later pass replaces keys and values, but overwrites the other states.
        kept = {path: each if path in BY_HEAD else each.clone() for path, each in tensors.items()}
        self._offer("layer", kept, index=index, values=values)

    def _finish(self) -> None:
        for index, layer in enumerate(self.cache.layers):
            if index not in self._shipped:
                self._ship_layer(index)
            elif any(take_apart(layer)[1].get(p) is not x for p, x in self._shipped[index].items()):
                raise self._changed_later(index)
        self._offer("finish", self._attached)
        self._shipped, self._attached = {}, {}

    def _offer(self, kind: str, tensors: dict[str, Tensor], **fields: object) -> None:
        sender, offers = self._sender, {}
        tensors = {path: each.detach().contiguous() for path, each in tensors.items()}
        with sender._changed:
            if self.is_done() or sender._is_closed:
                return
            for path, tensor in tensors.items():
                self._keys.append(sender._engine.register(tensor))
                offers[path] = [self._keys[-1], name_of(tensor.dtype), list(tensor.shape)]
            for peer in self._peers:
                sender._say(peer, kind, self._serial, tensors=offers, **fields)

    def _expire(self) -> None:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            late = " and ".join(self._titles[peer] for peer in list(self._waiting))
            error = Timeout(
                f"[cache] Request {self.request!r} failed. Waited {self._sender._timeout:g} s "
                f"after prefill for {late}. Check that it is not frozen "
                "and that every prefill rank ships it, or raise `timeout`."
            )
            self._end(error)

    def _end(self, error: PlaitError | None) -> None:
        sender = self._sender
        with sender._changed:
            if sender._shipments.pop(self._serial, None) is None:
                return
            for peer in self._waiting:
                sender._say_failure(peer, self._serial, error)  # type: ignore[arg-type]
            with suppress(UsageError):  # Closing has deregistered them.
                for key in self._keys:
                    sender._engine.deregister(key)
            self._error = error
            self._ended.set()
