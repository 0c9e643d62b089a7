"""Data-parallel training in PaddlePaddle. Nothing here names Plait; the command does:

plait paddle --python .venv/paddle/bin/python --nproc 2 -- examples/paddle_training.py
"""

import numpy as np
import paddle.distributed as dist

import paddle

dist.init_parallel_env()
rank, ranks = dist.get_rank(), dist.get_world_size()

paddle.seed(0)
layers = paddle.nn.Linear(4, 16), paddle.nn.Tanh(), paddle.nn.Linear(16, 1)
model = paddle.DataParallel(paddle.nn.Sequential(*layers))
optimizer = paddle.optimizer.Adam(0.02, parameters=model.parameters())

points = np.random.default_rng(0).normal(size=(96, 4)).astype("float32")
inputs = paddle.to_tensor(points[rank::ranks])
targets = paddle.sin(inputs.sum(axis=1, keepdim=True))

for step in range(1, 101):
    loss = paddle.nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    if step % 25 == 0:
        total = loss.detach().clone()
        if ranks > 1:
            dist.all_reduce(total)
        if rank == 0:
            print(f"step {step} on {ranks} ranks: loss {float(total) / ranks:.4f}")
