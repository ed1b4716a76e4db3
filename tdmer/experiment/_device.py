"""The state of torch that a run sets for its device, and puts back afterwards."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def running_on(device: torch.device, deterministic: bool) -> Iterator[None]:
    """Makes a GPU the current one, so that nothing, not even a plugin's code, strays onto GPU 0."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        if deterministic:
            stack.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            # Not `warn_only`, with which attention keeps its nondeterministic backward pass.
            torch.use_deterministic_algorithms(True)
            torch.backends.cudnn.benchmark = False
            if device.type == "cuda":  # older torch refuses to multiply matrices without this
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        yield
