"""A stand-in for a GPU: its tensors hold real values, and refuse to meet the host's wherever CUDA's would."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")  # The one device besides the CPU that needs no driver.
aten = torch.ops.aten
TAKE_HOST_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Remote(torch.Tensor):
    """A tensor on the stand-in."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = cls._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), keywords=None):
        return _run(operator, arguments, keywords or {})

    def tolist(self):
        return self.cpu().tolist()


def _refuse_mixing(operator, arguments, keywords):
    checked = [arguments, keywords]
    if operator.overloadpacket in TAKE_HOST_INDICES and isinstance(arguments[0], Remote):
        checked = arguments[2:]
    on_host = [x for x in tree_leaves(checked) if torch.is_tensor(x) and not isinstance(x, Remote) and x.ndim]
    changes_host = operator._schema.is_mutable and torch.is_tensor(arguments[0]) and arguments[0].is_cpu
    if operator is not aten.copy_.default and (on_host or changes_host or keywords.get("generator")):
        raise AssertionError(f"{operator} mixes the host and the device.")


def _run(operator, arguments, keywords):
    remote = {id(x.held): x for x in tree_leaves([arguments, keywords]) if isinstance(x, Remote)}
    wanted = keywords.get("device")
    to_device = bool(remote) if wanted is None else wanted == DEVICE
    if not remote and not to_device:
        return operator(*arguments, **keywords)
    if remote or keywords.get("generator"):
        _refuse_mixing(operator, arguments, keywords)
    if wanted is not None:
        keywords = keywords | {"device": torch.device("cpu")}
    held, held_keywords = tree_map_only(Remote, lambda x: x.held, (arguments, keywords))
    result = operator(*held, **held_keywords)
    if operator is aten.copy_.default:
        return arguments[0]
    if not to_device:
        return result
    changed = remote if operator._schema.is_mutable else {}
    return tree_map_only(torch.Tensor, lambda x: changed[id(x)] if id(x) in changed else Remote(x), result)


class _Operators(TorchDispatchMode):
    """Catches the operators that make a tensor on the stand-in, or move one there."""

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        return _run(operator, arguments, keywords or {})


class _Constructors(TorchFunctionMode):
    """Catches the constructors from data, which bypass the operators."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if function in (torch.tensor, torch.as_tensor) and keywords.get("device") == DEVICE:
            return function(*arguments, **keywords | {"device": None}).to(DEVICE)
        if function is torch.Tensor.new_tensor and isinstance(arguments[0], Remote):
            return torch.tensor(arguments[1], **{"dtype": arguments[0].dtype} | keywords).to(DEVICE)
        return function(*arguments, **keywords)


@contextmanager
def accelerator():
    with _Constructors(), _Operators():
        yield DEVICE
