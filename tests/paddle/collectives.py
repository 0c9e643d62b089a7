"""Every collective against NumPy, in both graph modes, and then failures."""

import functools
import itertools
import os

import numpy as np
import paddle.distributed as dist
from numpy.testing import assert_array_equal

import paddle
from paddle import _C_ops

RANK, RANKS = dist.get_rank(), dist.get_world_size()
ALL, LAST = range(RANKS), RANKS - 1
NEXT, PREVIOUS = (RANK + 1) % RANKS, (RANK - 1) % RANKS
COUNTS = [1, 7, 4099, 300_001]  # The last is more than a send can leave behind.


def values(rank, count, dtype="float32"):
    return ((np.arange(count) * (rank + 2) + rank) % 5 + 1).astype(dtype)


def parts(rank, count):
    return [values(rank, count) + 10 * peer for peer in ALL]


def mine(count, dtype="float32"):
    return paddle.to_tensor(values(RANK, count, dtype))


def everyones(count, dtype="float32"):
    return [values(rank, count, dtype) for rank in ALL]


def tensors(arrays):
    return [paddle.to_tensor(each) for each in arrays]


def check(results, expected):
    if isinstance(results, list):
        assert_array_equal([np.array(each) for each in results], expected)
    else:
        assert_array_equal(np.array(results), expected)


def reductions():
    op = dist.ReduceOp
    functions = {op.SUM: np.sum, op.MAX: np.max, op.MIN: np.min, op.PROD: np.prod}
    for count, (reduction, function) in itertools.product(COUNTS, functions.items()):
        whole, rooted = mine(count), mine(count)
        dist.all_reduce(whole, reduction)
        dist.reduce(rooted, LAST, reduction, sync_op=False).wait()
        check(whole, function(everyones(count), axis=0))
        check(rooted, np.array(whole) if RANK == LAST else values(RANK, count))
    dist.stream.all_reduce(tensor := mine(7), use_calc_stream=True)
    check(tensor, sum(everyones(7)))


def types():
    floats = ["float16", "bfloat16", "float64", "complex64", "complex128"]
    for dtype in ["int8", "uint8", "int16", "int32", "int64", *floats]:
        tensor = mine(7).astype(dtype)
        dist.all_reduce(tensor)
        check(tensor.astype("complex64"), sum(everyones(7)))
    dist.all_reduce(scalar := paddle.to_tensor(2.0))
    check(scalar, 2 * RANKS)
    flags = paddle.to_tensor([RANK == LAST, False])
    dist.all_reduce(flags, dist.ReduceOp.MAX)
    check(flags, [True, False])


def movements():
    for count in COUNTS:
        tensor, results = mine(count), []
        dist.broadcast(tensor, LAST)
        check(tensor, values(LAST, count))
        dist.all_gather(results, mine(count))
        check(results, everyones(count))
        dist.reduce_scatter(tensor, tensors(parts(RANK, count)))
        check(tensor, sum(parts(rank, count)[RANK] for rank in ALL))
        dist.scatter(tensor, tensors(parts(RANK, count)), LAST)
        check(tensor, parts(LAST, count)[RANK])
        dist.gather(mine(count), results := [], LAST)
        check(results, everyones(count) if RANK == LAST else [])
        dist.alltoall(results := [], tensors(parts(RANK, count)))
        check(results, [parts(rank, count)[RANK] for rank in ALL])


def uneven_all_to_all():
    def part(source, target):
        return values(source, 2 * source + target) + target  # Rank 0 sends itself nothing.

    sent, expected = [part(RANK, peer) for peer in ALL], [part(peer, RANK) for peer in ALL]
    result = paddle.zeros([sum(map(len, expected))])
    sizes = [*map(len, sent)], [*map(len, expected)]
    dist.alltoall_single(result, paddle.to_tensor(np.concatenate(sent)), *sizes)
    check(result, np.concatenate(expected))


def sends():
    for count in COUNTS:
        tensor = mine(count)
        if RANK == 0:
            dist.send(tensor, LAST)
        elif RANK == LAST:
            dist.recv(tensor, 0)
            check(tensor, values(0, count))
        # Every rank receives first, and drops what it sends before that has left.
        batch = [dist.P2POp(dist.irecv, tensor, PREVIOUS)]
        tasks = dist.batch_isend_irecv([*batch, dist.P2POp(dist.isend, mine(count), NEXT)])
        paddle.zeros([count])
        for task in tasks:
            task.wait()
        check(tensor, values(PREVIOUS, count))


def receives_before_kernels():
    """On the stream of the kernels, nobody waits for a task."""
    count = COUNTS[-1]
    tensor, options = mine(count), {"use_calc_stream": True}
    if RANK == 0:
        dist.stream.recv(tensor, LAST, **options)
        check(tensor + tensor, 2 * values(LAST, count))
    elif RANK == LAST:
        dist.stream.send(tensor, 0, **options)
    dist.stream.gather(mine(7), results := [], LAST, **options)
    check(results, everyones(7) if RANK == LAST else [])


def objects():
    dist.all_gather_object(gathered := [], {"rank": "x" * RANK})
    assert gathered == [{"rank": "x" * rank} for rank in ALL]
    dist.broadcast_object_list(told := [("from", RANK)], LAST)
    assert told == [("from", LAST)]
    dist.scatter_object_list(dealt := [], [[RANK] * peer for peer in ALL], LAST)
    assert dealt == [[LAST] * RANK]
    dist.barrier()


@functools.cache
def last_two():
    group = dist.new_group([LAST - 1, LAST])
    dist.barrier(group)
    return group


def groups():
    if last_two().is_member():
        dist.all_reduce(tensor := mine(4099), group=last_two())
        check(tensor, sum(everyones(4099)[-2:]))


def run_graph(build, array, place):
    paddle.enable_static()
    with paddle.static.program_guard(program := paddle.static.Program(), paddle.static.Program()):
        results = build(paddle.static.data("x", array.shape, array.dtype))
    return paddle.static.Executor(place).run(program, {"x": array}, results)


def in_own_stream(result):
    result.get_defining_op().set_execution_stream("world")
    return result


def static_collectives():
    def build(x):
        # The one is on the device, and the other comes from a kernel of the CPU.
        return [*every_operator(x), *every_operator(x * 1.0)]

    def every_operator(x):
        if RANK == 0:
            _C_ops.send_v2(x, 0, NEXT, True, False)
        received = _C_ops.recv_v2(x.shape, x.dtype, PREVIOUS, 0, True, False)
        if RANK != 0:
            _C_ops.send_v2(x, 0, NEXT, True, False)
        return [
            received,
            _C_ops.all_reduce(x, 0, dist.ReduceOp.MAX),
            _C_ops.broadcast(x, 0, LAST),
            _C_ops.all_gather(x, 0, RANKS),
            _C_ops.reduce_scatter(x, 0, RANKS),
            _C_ops.all_to_all(x, 0),
            in_own_stream(_C_ops.reduce(x, 0, LAST, dist.ReduceOp.SUM)),
        ]

    dist.barrier()
    for count in COUNTS[::3]:
        inputs = [np.array(parts(rank, count)) for rank in ALL]
        expected = [
            inputs[PREVIOUS],
            np.max(inputs, axis=0),
            inputs[LAST],
            np.concatenate(inputs),
            sum(inputs)[RANK : RANK + 1],
            [each[RANK] for each in inputs],
            sum(inputs) if RANK == LAST else inputs[RANK],
        ]
        results = run_graph(build, inputs[RANK], paddle.CustomPlace("plait", 0))
        for result, right in zip(results, 2 * expected, strict=True):
            check(result, right)


def static_groups():
    def build(x):
        whole, part = x * 1.0, x * 1.0
        dist.all_reduce(whole)
        if group.is_member():
            part = _C_ops.all_reduce(part, group.id, dist.ReduceOp.AVG)
        return [whole, part]

    group = last_two()
    whole, part = run_graph(build, values(RANK, 7), paddle.CustomPlace("plait", 0))
    check(whole, sum(everyones(7)))
    check(part, sum(everyones(7)[-2:]) / 2 if group.is_member() else values(RANK, 7))


def graph_on_the_cpu():
    def build(x):
        dist.all_reduce(x)
        return [x]

    dist.barrier()
    check(run_graph(build, values(RANK, 7), paddle.CPUPlace()), [sum(everyones(7))])


def collectives_in_to_static():
    @paddle.jit.to_static(full_graph=True)
    def total(x):
        doubled = x * 2
        dist.all_reduce(doubled)
        return doubled + x

    check(total(mine(7)), 2 * sum(everyones(7)) + values(RANK, 7))


# The first needs the world to be the only group.
CASES = [graph_on_the_cpu, reductions, types, movements, uneven_all_to_all, sends, objects, groups]
CASES += [static_collectives, static_groups, collectives_in_to_static, receives_before_kernels]

# The verdict of each of these is an exception's text.


def unordered_complex():
    dist.all_reduce(mine(3, "complex64"), dist.ReduceOp.MAX)


def unnamed_group():
    place = paddle.CustomPlace("plait", 0)
    run_graph(lambda x: [_C_ops.reduce(x, 0, 0, 0)], values(RANK, 7), place)


def unconnected_group():
    group, place = dist.new_group([*ALL]), paddle.CustomPlace("plait", 0)

    def build(x):
        result = _C_ops.all_gather(x, group.id, RANKS)
        result.get_defining_op().set_execution_stream("unconnected")
        return [result]

    run_graph(build, values(RANK, 7), place)


def mismatch():
    if last_two().is_member():
        dist.all_reduce(mine(3 + (RANK == LAST)), group=last_two())


def death_in_receive():
    dist.barrier()
    if RANK == LAST == 1:
        os._exit(0)
    if RANK == LAST:  # Leaving with a receive that nobody matches must not hold up the others.
        dist.irecv(mine(7), 0)
        raise SystemExit
    dist.recv(mine(7), LAST)


def death_in_graph():
    place = paddle.CustomPlace("plait", 0)
    run_graph(lambda x: [_C_ops.all_reduce(x, 0, 0)], values(RANK, 7), place)


FAULTS = [unordered_complex, unnamed_group, unconnected_group, mismatch]
FAULTS += [death_in_receive, death_in_graph]
