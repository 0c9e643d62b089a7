"""Every method and activation that works in place, on views, against the place `cpu`."""

from itertools import product

import numpy as np
import paddle.distributed as dist
from paddle.nn import functional

import paddle

HOMES = [paddle.Tensor, functional, paddle]
VIEWS = [np.s_[0], np.s_[1], np.s_[:, 1]]
# These concern gradients or the wrapper, and not the elements.
OTHERS = {"detach_", "grad_", "reconstruct_from_", "requires_grad_"}


def arguments_of(name, other):
    index, mask = paddle.to_tensor([2, 0, 1]), paddle.to_tensor(np.eye(3, dtype=bool))
    special = {
        "addmm_": (other, other),
        "apply_": (lambda each: each * 2,),
        "baddbmm_": (other[None], other[None]),
        "cast_": ("int32",),
        "clip_": (0.3, 0.6),
        "copy_": (other, True),
        "fill_": (7,),
        "fill_diagonal_": (7,),
        "fill_diagonal_tensor_": (other[0],),
        "flatten_": (),
        "geometric_": (0.3,),
        "index_add_": (index, 0, other),
        "index_fill_": (index[:1], 0, 7),
        "index_put_": ((index,), other),
        "lerp_": (other, 0.5),
        "masked_fill_": (mask, 7),
        "masked_scatter_": (mask, other),
        "multigammaln_": (1,),
        "polygamma_": (1,),
        "pow_": (2,),
        "put_along_axis_": (index[None], other[:1], 0),
        "renorm_": (2, 0, 0.5),
        "reshape_": ([9],),
        "resize_": ([2, 2],),
        "scale_": (2, 1),
        "scatter_": (index, other),
        "scatter_add_": (0, index[None], other[:1]),
        "set_": (other,),
        "transpose_": ([1, 0],),
        "unsqueeze_": (0,),
        "__setitem__": (mask, 7),
    }
    return [special[name]] if name in special else [(), (other,), (0,)]


def outcome(place, name, where, dtype, choice):
    """The base and the view after the method, and after a change that shows they are still one."""
    paddle.set_device(place)
    values = np.linspace(0.1, 0.9, 36).reshape(4, 3, 3) * (1 if dtype == "float32" else 9)
    base, other = (paddle.to_tensor(each.astype(dtype)) for each in (values[:3], values[3]))
    view = base[where]
    paddle.seed(1)
    if name == "where_":
        paddle.where_(paddle.to_tensor(np.eye(3, dtype=bool)), view, other)
    elif name == "embedding_renorm_":
        functional.embedding_renorm_(paddle.to_tensor([0, 2]), view, 0.1)
    elif name == "batch_norm":  # It changes the running mean.
        weight = paddle.ones([3])
        other = functional.batch_norm(other, view[0], other[0] + 1, weight, weight, training=True)
    else:
        method = next(getattr(home, name) for home in HOMES if hasattr(home, name))
        method(view[None] if name == "baddbmm_" else view, *arguments_of(name, other)[choice])
    seen = [base.numpy(), view.numpy()]
    view.zero_()
    return [*seen, base.numpy(), other.numpy()]


def methods_on_views():
    """The ranks share them out."""
    names = sorted({name for home in HOMES for name in dir(home) if name[0] != "_"})
    names = [name for name in names if name.endswith("_") and name not in OTHERS]
    assert len(names) > 100
    names += ["__setitem__", "batch_norm"]
    faults = []
    for name in names[dist.get_rank() :: dist.get_world_size()]:
        compared = 0
        for dtype, choice, where in product(["float32", "int32"], range(3), VIEWS):
            if compared >= len(VIEWS):
                break
            try:
                expected = outcome("cpu", name, where, dtype, choice)
            except Exception:  # It takes other arguments or another type.
                continue
            compared += 1
            try:
                found = outcome("plait:0", name, where, dtype, choice)
                for mine, theirs in zip(found, expected, strict=True):
                    np.testing.assert_array_equal(mine, theirs, strict=True)
            except Exception as error:
                faults.append(f"{name} on {where}: {error}")
        if not compared:
            faults.append(f"{name} took none of the arguments")
    assert not faults, "\n".join(faults)


CASES = [methods_on_views]
