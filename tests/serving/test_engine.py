import os
import threading
import weakref

import numpy
import pytest
import torch

from backend.test_accelerator import CUDA_STAND_IN, Toy, skip_without
from plait import PeerLost, UsageError
from plait.transfer import Engine
from ranks import run_ranks


@pytest.fixture
def pair():
    with Engine("near") as near, Engine("far") as far:
        yield near, far, near.connect(far.address)


def test_tensors_go_both_ways(pair):
    near, far, peer = pair
    assert far.address.endswith("-127.0.0.1")
    pool, values = torch.zeros(4, 3), torch.arange(6.0).view(2, 3)
    key = far.register(pool)
    write = near.write(peer, [(values[0], key, 36), (values[1], key, 0)], notice=b"\0\xff")
    back, notice = far.receive(30)
    assert notice == b"\0\xff" and pool.tolist() == [[3, 4, 5], [0, 0, 0], [0, 0, 0], [0, 1, 2]]
    near.read(peer, [(fetched := torch.empty(2), key, 40)]).wait()
    assert write.is_done() and fetched.tolist() == [1, 2]
    far.notify(back, b"thanks").wait()
    assert [near.receive(), near.receive()] == [(peer, b"thanks"), None]


def test_bad_input_is_refused(pair):
    near, far, peer = pair
    key, ones = far.register(pool := torch.zeros(4)), torch.ones(4)
    for piece, words in [
        ((ones, key, 4), "Piece 1 has 16 bytes at offset 4, but its region on 'far' at"),
        ((ones, key, -4), "Piece 1 has the offset -4"),
        ((ones, "0" * 32, 0), "Piece 1 has a key that 'far' at .* does not know"),
        ((ones, "key", 0), "These 3 characters are not a key"),
        ((ones[::2], key, 0), r"shape \[2\] that is not plain bytes in a row"),
        ((ones.to("meta"), key, 0), "not plain bytes"),
    ]:
        with pytest.raises(UsageError, match=words):
            near.write(peer, [(ones, key, 0), piece]).wait()
    assert not pool.any()
    with pytest.raises(UsageError, match="There is no reach 'world'"):
        Engine(reach="world")


def test_memory_lives_as_long_as_the_engine_needs_it(pair):
    near, far, peer = pair
    arrays = [numpy.zeros(2**20), numpy.ones(2**20)]
    watched = [weakref.ref(each) for each in arrays]
    key = far.register(torch.from_numpy(arrays[0]))
    near.write(peer, [(torch.from_numpy(arrays[1]), key, 0)])
    del arrays
    near.notify(peer, b"after").wait()
    near.check(peer)
    assert watched[0]().all() and watched[1]() is None
    far.deregister(key)
    assert watched[0]() is None


def test_closing_wakes_a_thread_and_tells_peers(pair):
    near, far, peer = pair
    threading.Timer(0.01, far.close).start()
    with pytest.raises(UsageError, match=r"\[receive\] This engine is closed"):
        far.receive(30)
    assert near.receive(30) == (peer, b"")
    with pytest.raises(PeerLost, match="Lost 'far' at"):
        near.check(peer)


def test_a_forked_child_cannot_use_an_engine(pair):
    def child():
        pair[0].close()
        with pytest.raises(UsageError, match="made before a fork"):
            pair[0].notify(pair[2], b"hello")

    run_ranks(1, child, fresh=False)
    pair[0].notify(pair[2], b"hello").wait()


def swap_between_chips():
    rank = torch.distributed.get_rank()
    adaptor = ["opencl", "cuda"][rank]
    os.environ.update(TOY_DEVICE=adaptor, PLAIT_DEVICE=adaptor, PLAIT_DEVICE_RUNTIME=CUDA_STAND_IN)
    values = torch.arange(300_001.0)
    own = (values * rank).to(Toy().name)
    with Engine() as engine:
        offer = [engine.address, engine.register(own)]
        torch.distributed.broadcast_object_list(offer, src=1)
        if rank == 0:
            peer = engine.connect(offer[0])
            engine.read(peer, [(own, offer[1], 0)])
            engine.write(peer, [(own[1:], offer[1], 0)], b"shifted").wait()
        else:
            engine.receive(60)
            values[:-1] += 1
        assert torch.equal(own.cpu(), values)


def test_the_two_sides_may_have_different_chips():
    skip_without("opencl")
    run_ranks(2, swap_between_chips)
