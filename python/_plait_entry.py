"""What `import torch` runs once Plait is installed.

It lives outside the package because importing that fails beside another torch version, and
`import torch` must not.
"""

from typing import Any


def register() -> None:
    """Makes "plait" a torch.distributed backend, for the accelerator that torch has by now too."""
    import torch
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("plait", _create, extended_api=True, devices=["cpu"])
        # Added afterwards, or Plait would become that device's default before its vendor's backend.
        if (accelerator := torch._C._get_accelerator().type) != "cpu":
            dist.Backend.backend_capability["plait"].append(accelerator)


def _create(group: Any, _options: object) -> Any:
    from plait.backend import create

    return create(group)
