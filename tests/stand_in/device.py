"""A stand-in GPU: CPU tensors that claim to be on one, and are held to its rules.

It shows where tensors are and where the host would wait. It says nothing about speed.
"""

import traceback
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = torch.device("cuda", 63)  # no real one, whose cached tables would get mixed up with ours
CPU = torch.device("cpu")

_ATEN = torch.ops.aten
_PROPERTIES = {
    Tensor.device.__get__: DEVICE,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
}
_MAY_MIX = {Tensor.data.__set__, torch._has_compatible_shallow_copy_type, torch._C._nn._parse_to}
_FROM_VALUES = {torch.tensor, torch.as_tensor, Tensor.new_tensor}
_INDEXING = {_ATEN.index, _ATEN.index_put, _ATEN.index_put_, _ATEN._index_put_impl_}
_READS_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Misplaced(AssertionError):
    """A real GPU would raise an error here, or race."""


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def notes(tensor):
    """What is known about its storage, and so about all its views."""
    return vars(tensor.untyped_storage())


def on_gpu(tensor):
    return "on_gpu" in notes(tensor)


def placed(result):
    for tensor in tensors_in(result):
        notes(tensor)["on_gpu"] = True
    return result


class StandIn(TorchFunctionMode):
    """Tracks placement. `waits` names the line of each wait, and `launches` counts operations."""

    def __init__(self, has_kernels=True):
        super().__init__()
        self.waits, self.launches, self.has_kernels = [], 0, has_kernels
        self.caller = None  # the torch function that is running, if it works on the GPU
        self.side_stream = self.capture = None  # see runtime.py

    def wait(self, cause):
        frames = (x for x in traceback.walk_stack(None) if _is_ours(x[0].f_code.co_filename))
        frame, line = next(frames)
        self.waits.append(f"{cause} at {Path(frame.f_code.co_filename).name}:{line}")
        if self.capture:
            raise RuntimeError(f"called a synchronizing CUDA operation: {self.waits[-1]}")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in _PROPERTIES and on_gpu(args[0]):
            return _PROPERTIES[func]
        if func in (Tensor.to, Tensor.cpu, Tensor.cuda):
            return self._move(func, args, kwargs)
        if func is Tensor.pin_memory:
            return self._pin(args[0])
        tensors = tensors_in([args, list(kwargs.values())])
        there = [x for x in tensors if on_gpu(x)]
        target = kwargs.get("device")
        if func in _MAY_MIX or not (there if target is None else _is_gpu(target)):
            return func(*args, **kwargs)
        if func in (Tensor.numpy, Tensor.__array__) or kwargs.get("generator"):
            raise Misplaced(f"{func.__name__} needs the CPU")
        if lacks := [call for x in there for call in notes(x).get("lacks", ())]:
            raise Misplaced(f"an upload on a side stream is used without {min(lacks)}")
        if func in _FROM_VALUES or func is Tensor.tolist:
            self.wait(func.__name__)
        elif func in (Tensor.__getitem__, Tensor.__setitem__):
            self._check_indexing(*args)
        elif func is Tensor.copy_ and len(there) == 1:
            self._copy(args[1], kwargs.get("non_blocking"))
            return func(*args, **kwargs)
        elif target is None and any(x.dim() and not on_gpu(x) for x in tensors):
            raise Misplaced(f"{func.__name__} got tensors on the CPU and on the GPU")
        return placed(self._run(func, args, kwargs | ({"device": CPU} if target else {})))

    def _run(self, func, args, kwargs):
        self.caller = func
        try:
            return func(*args, **kwargs)
        finally:
            self.caller = None

    def _move(self, func, args, kwargs):
        source, options = args[0], dict(kwargs)
        copies = options.pop("copy", False)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args[1:], **options)
        if func is not Tensor.to:
            device = "cuda" if func is Tensor.cuda else "cpu"
        like = tensors_in(args[1:]) or ([] if device else [source])
        is_bound = on_gpu(like[0]) if like else _is_gpu(device)
        crosses = is_bound != on_gpu(source)
        options = {"copy": copies or crosses, "memory_format": layout or torch.preserve_format}
        if crosses:
            self._copy(source, non_blocking)
        if not is_bound:
            return source.to(dtype or source.dtype, **options)
        result = placed(self._run(Tensor.to, (source, dtype or source.dtype), options))
        if crosses and self.side_stream:
            notes(result)["lacks"] = {"wait_stream", "record_stream"}
            self.side_stream.uploads.append(notes(result)["lacks"])
        return result

    def _copy(self, source, non_blocking):
        if source.numel() and not (non_blocking and "pinned" in notes(source)):
            self.wait("a download" if on_gpu(source) else "a blocking upload")

    def _pin(self, tensor):
        if on_gpu(tensor):
            raise Misplaced("only a tensor on the CPU can be pinned")
        pinned = tensor if "pinned" in notes(tensor) else tensor.clone()
        notes(pinned)["pinned"] = True
        return pinned

    def _check_indexing(self, tensor, index, *values):
        parts = index if isinstance(index, tuple) else (index,)
        lists = [x for x in parts if isinstance(x, list) or getattr(x, "ndim", 0)]
        is_there = [isinstance(x, Tensor) and on_gpu(x) for x in lists]
        if not on_gpu(tensor):
            if lists or not values:
                raise Misplaced("a tensor on the CPU is indexed with tensors on the GPU")
            self.wait("a download")
            return
        if not all(is_there):
            self.wait("an index from the CPU")
        for value in values:
            is_tensor = isinstance(value, Tensor)
            if is_tensor and value.dim() and not on_gpu(value) and lists:
                raise Misplaced("values on the CPU are scattered into a tensor on the GPU")
            if not (is_tensor and on_gpu(value)) and (lists or (is_tensor and value.dim())):
                self.wait("a value from the CPU")


class Kernels(TorchDispatchMode):
    """Sees the operations that a function on the GPU comes down to, and those of its gradient."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        gpu, kwargs = self._gpu, kwargs or {}
        if gpu.caller is None or op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if op.overloadpacket in _INDEXING:
            if any(x.dtype == torch.bool for x in tensors_in(args[1])):
                gpu.wait("a mask")
        elif op.namespace == "tdmer" and not gpu.has_kernels:
            gpu.wait(f"the twin of {op}")
        elif not _READS_BACK.isdisjoint(op.tags):
            if gpu.caller is F.one_hot:  # only the CPU's version checks the labels
                return op(*args, **kwargs)
            gpu.wait(op)
        gpu.launches += "empty" not in op.__name__
        return gpu.capture.add(op, args, kwargs) if gpu.capture else op(*args, **kwargs)


def _is_gpu(device):
    device = torch.device(device)
    if device.type == "cuda" and device != DEVICE:
        raise Misplaced(f"the run is on {DEVICE}, not on {device}")
    return device == DEVICE


def _is_ours(path):
    return "/torch/" not in path and Path(path).stem not in ("device", "runtime", "contextlib")
