"""Detection, on a CPU, of operations that a CUDA graph cannot replay."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

HOST_READ_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class OperationTrace(TorchDispatchMode):
    """Records each operator with its shapes and Python scalars, which a graph would freeze."""

    def __init__(self):
        super().__init__()
        self.operations, self.hazards, self._is_paused = [], [], False

    @contextmanager
    def pause(self):
        self._is_paused = True
        yield
        self._is_paused = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not self._is_paused and operator.namespace != "profiler":
            self.operations.append((operator, tree_map(describe_argument, (args, kwargs))))
            if is_hazard(operator, args):
                self.hazards.append(operator.name())
        return operator(*args, **(kwargs or {}))


def describe_argument(value):
    return (tuple(value.shape), value.dtype) if isinstance(value, torch.Tensor) else value


def is_hazard(operator, args):
    name = operator.overloadpacket.__name__
    if name.lstrip("_").startswith(("index_put", "index")) and isinstance(args[1], list):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    copies_from_host = name.startswith("lift_fresh")
    return copies_from_host or name == "nms" or bool(HOST_READ_TAGS & set(operator.tags))
