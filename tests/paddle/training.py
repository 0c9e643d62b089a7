"""One model, trained on the ranks' shares of a batch and by one process on all of it."""

import functools
from itertools import product

import numpy as np
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.sharding import group_sharded_parallel

import paddle
from paddle import _C_ops, nn

RANK, RANKS = dist.get_rank(), dist.get_world_size()
STEPS, ROWS = 4, 12
_random = np.random.default_rng(0)
FEATURES = _random.normal(size=(STEPS, ROWS, 4)).astype("float32")
WORDS = _random.integers(7, size=(STEPS, ROWS))


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding, self.first = nn.Embedding(7, 4), nn.Linear(4, 5)
        self.norm, self.last = nn.LayerNorm(5), nn.Linear(5, 3)

    def forward(self, features, words):
        hidden = nn.functional.relu(self.first(features + self.embedding(words)))
        return nn.functional.cross_entropy(self.last(self.norm(hidden + 1) * hidden), words % 3)


def start_of(model, seed=0):
    random = np.random.default_rng(seed)
    return [random.normal(size=each.shape).astype("float32") for each in model.parameters()]


def shares(rank=RANK, ranks=RANKS):
    return zip(FEATURES[:, rank::ranks].copy(), WORDS[:, rank::ranks].copy(), strict=True)


def make_optimizer(parameters=None):
    # Unlike Adam's, its steps show a gradient's scale.
    return paddle.optimizer.Momentum(0.1, parameters=parameters)


def train(wrap, batches, seed=0):
    model = Model()
    for parameter, value in zip(model.parameters(), start_of(model, seed), strict=True):
        parameter.set_value(value)
    wrapped, optimizer = wrap(model, make_optimizer(model.parameters()))
    for features, words in batches:
        wrapped(paddle.to_tensor(features), paddle.to_tensor(words)).backward()
        optimizer.step()
        optimizer.clear_grad()
    return [each.numpy() for each in model.parameters()]


@functools.cache
def one_process():
    paddle.disable_static()
    paddle.set_device("cpu")
    trained = train(lambda *both: both, shares(0, 1))
    for before, after in zip(start_of(Model()), trained, strict=True):
        assert abs(after - before).max() > 1e-2
    return trained


def compare(parameters):
    for mine, expected in zip(parameters, one_process(), strict=True):
        np.testing.assert_allclose(mine, expected, rtol=1e-5, atol=1e-5)


def dynamic_training():
    def wrap(model, optimizer):
        return paddle.DataParallel(model), optimizer

    compare(train(wrap, shares(), seed=RANK))  # Rank 0's start is broadcast.


def fleet_training():
    def wrap(model, optimizer):
        return fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)

    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": RANKS}
    fleet.init(is_collective=True, strategy=strategy)
    compare(train(wrap, shares(), seed=RANK))


def sharded_training():
    """Its parameters and gradients are views of flat buffers."""
    compare(train(lambda *both: group_sharded_parallel(*both, "os_g")[:2], shares()))


def to_static_training():
    def wrap(model, optimizer):
        return paddle.DataParallel(paddle.jit.to_static(model, full_graph=True)), optimizer

    compare(train(wrap, shares(), seed=RANK))


def static_training():
    place = paddle.CustomPlace("plait", 0)
    paddle.enable_static()
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup):
        model, optimizer = Model(), make_optimizer()
        features = paddle.static.data("features", [ROWS // RANKS, 4])
        loss = model(features, paddle.static.data("words", [ROWS // RANKS], "int64"))
        gradients = optimizer.backward(loss / RANKS)
        for _, gradient in gradients:
            dist.all_reduce(gradient)
        optimizer.apply_gradients(gradients)
    executor, scope = paddle.static.Executor(place), paddle.static.global_scope()
    executor.run(startup)
    tensors = [scope.find_var(each.name).get_tensor() for each in model.parameters()]
    for tensor, value in zip(tensors, start_of(model), strict=True):
        tensor.set(value, place)
    for features, words in shares():
        executor.run(main, {"features": features, "words": words}, [loss])
    compare([np.array(tensor) for tensor in tensors])


def views():
    whole = paddle.ones([3, 2])
    whole[0].zero_()
    whole[1].add_(whole[2]).scale_(3)
    whole[:, 1].clip_(max=5)
    assert whole.tolist() == [[0, 0], [6, 5], [1, 1]]


def static_state():
    """Variables such as an optimizer's, which start on either place, and which kernels of either
    place change. Paddle moves one that has a single reader differently."""
    paddle.enable_static()
    main, startup = paddle.static.Program(), paddle.static.Program()
    starts = [nn.initializer.Constant(2.0), nn.initializer.Assign(np.full(1, 2, "float32"))]
    changes = [_C_ops.square_, lambda value: _C_ops.multiply_(value, value)]
    cases = {f"state{i}": case for i, case in enumerate(product(starts, changes, [False, True]))}
    with paddle.static.program_guard(main, startup):
        for name, (start, change, is_read) in cases.items():
            value = paddle.pir.core.create_persistable_value(
                "float32", [1], name, initializer=start
            )
            if is_read:
                paddle.sin(value)
            change(value)
    executor = paddle.static.Executor(paddle.CustomPlace("plait", 0))
    for program in (startup, main, main):
        executor.run(program)
    for name in cases:
        assert np.array(paddle.static.global_scope().find_var(name).get_tensor()) == 16, name


CASES = [dynamic_training, fleet_training, sharded_training, to_static_training, static_training]
CASES += [views, static_state]
