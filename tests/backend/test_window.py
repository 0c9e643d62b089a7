import os
import signal

import pytest
import torch
import torch.distributed as dist

from plait import PeerLost, UsageError, Window
from ranks import on_ranks, run_ranks


def rows_of(rank):
    return (torch.arange(3 * 7001).view(3, 7001) % 199 + rank).to(torch.bfloat16)


@pytest.mark.parametrize("clusters", ["", "0,0,1"])
@on_ranks(3)
def test_every_call_reaches_every_rank(clusters):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLAIT_CLUSTERS", clusters)
        group = dist.new_group(backend="plait")
        inbox = Window.zeros(3, 7001, dtype=torch.bfloat16, group=group)
        shown = Window(rows_of(rank := dist.get_rank()), group=group)
        words = Window.zeros((3,), dtype=torch.float64, group=group)
    for peer in range(3):
        inbox.put(rows_of(rank)[peer, 1:], peer, rank * 7001 + 1, async_op=True)
        inbox.put_value(-rank, peer, rank * 7001)
        inbox.signal(peer, 63)
        words.put_value(rank + 0.1, peer, rank)
    words.flush()
    for peer in range(3):
        inbox.wait_signal(peer, 63, 1)
        assert (inbox.signal_count(peer, 63), inbox.signal_count(peer, 0)) == (1, 0)
        assert inbox.tensor[peer].tolist() == [-peer, *rows_of(peer)[rank, 1:].tolist()]
        work = shown.get(
            fetched := torch.empty(2, 7001, dtype=torch.bfloat16), peer, 7001, async_op=True
        )
        work.wait()
        assert work.is_completed() and torch.equal(fetched, rows_of(peer)[1:])
    dist.barrier()
    assert words.tensor.tolist() == [0.1, 1.1, 2.1]
    mapped = [words.tensor_of(peer) for peer in range(3)]
    assert [each is None for each in mapped] == [
        bool(clusters) and (peer == 2) != (rank == 2) for peer in range(3)
    ]
    words.free()
    assert all(each is None or each.tolist() in ([0.1, 1.1, 2.1], [0, 0, 0]) for each in mapped)
    assert words.tensor.tolist() == [0.1, 1.1, 2.1]
    dist.destroy_process_group(group)
    with pytest.raises(UsageError, match="communicator was destroyed"):
        inbox.signal(0)


@on_ranks(2)
def test_mistakes_are_named_and_touch_nothing():
    peer = 1 - dist.get_rank()
    with pytest.raises(UsageError, match="16 bytes on rank 0 but 20 on rank 1"):
        Window.zeros(4 + dist.get_rank())
    with pytest.raises(UsageError, match="Use a contiguous one"):
        Window(torch.zeros(4, 2).t())
    with pytest.raises(UsageError, match=r"backend is gloo\. Use a plait group"):
        Window.zeros(4, group=dist.new_group(backend="gloo"))
    window, ones = Window(torch.zeros(4)), torch.ones(2)
    for call, phrase in [
        (lambda: window.put(ones, peer, 3), "2 elements at offset 3 lie outside the window"),
        (lambda: window.put(ones, peer, -1), "at offset -1 lie outside"),
        (lambda: window.get(ones, peer, 2**62), "which has 4 elements"),
        (lambda: window.put_value(1, peer, 4), "1 elements at offset 4"),
        (lambda: window.put(ones.double(), peer), "Double"),
        (lambda: window.get(torch.ones(4)[::2], peer), "Use a contiguous one"),
        (lambda: window.put(ones, 2), "The peer is 2"),
        (lambda: window.flush(-1), "The peer is -1"),
        (lambda: window.put(ones, peer, signal=64), "no signal 64. Use one from 0 to 63"),
        (lambda: window.wait_signal(peer, 0, -1), "The count is -1"),
    ]:
        with pytest.raises(UsageError, match=phrase):
            call()
    with pytest.raises(RuntimeError, match="not resizable"):
        window.tensor.resize_(1000)
    window.put(torch.tensor([[1.0, 2.0], [3.0, 4.0]]).t()[0], peer, 2, signal=0)
    window.wait_signal(peer, 0, 1)
    assert window.tensor.tolist() == [0, 0, 1, 3]
    if (child := os.fork()) == 0:
        try:
            window.signal(peer)
        except UsageError as error:
            os._exit("is a fork of the one that made the window" not in str(error))
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    window.tensor.share_memory_()
    with pytest.raises(UsageError, match="was given other memory"):
        window.flush()
    window.free()
    with pytest.raises(UsageError, match=r"\[put\] The window was freed"):
        window.put(ones, peer)


def wait_for_the_dead():
    window = Window.zeros(1)
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(PeerLost, match=r"\[wait_signal\] Lost rank 1"):
        window.wait_signal(1, 0, 1)


def test_a_wait_names_a_dead_peer():
    run_ranks(2, wait_for_the_dead, casualties=[1])
