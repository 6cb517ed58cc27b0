"""A device that is not the CPU, for machines that have no other. It registers itself with torch for good.

It computes on the CPU, but refuses what a GPU refuses: tensors of both devices in one operation, NumPy, and a CPU
generator. It also counts the bytes that it holds.
"""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

torch.utils.backend_registration._setup_privateuseone_for_python_backend("pretend")
torch.pretend.get_amp_supported_dtype = lambda: [torch.float16]  # recomputation asks for it
DEVICE = torch.device("pretend", 0)
aten = torch.ops.aten
#: These take CPU tensors beside others on a GPU too.
MIXING = {aten.copy_, aten._to_copy, aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}


class Usage:
    def __init__(self):
        self.now = self.peak = 0
        self._storages = weakref.WeakSet()

    def hold(self, storage):
        if storage not in self._storages:
            self._storages.add(storage)
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size):
        self.now -= size


usage = Usage()


class Elsewhere(torch.Tensor):
    @staticmethod
    def __new__(cls, content):
        layout = {"strides": content.stride(), "storage_offset": content.storage_offset()}
        made = cls._make_wrapper_subclass(cls, content.shape, dtype=content.dtype, device=DEVICE, **layout)
        made.content = content
        usage.hold(content.untyped_storage())
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})

    def tolist(self):
        return self.content.tolist()

    def new_tensor(self, data):
        return Elsewhere(self.content.new_tensor(data))


def from_numbers(data, *, device=None, make=torch.tensor, **options):
    """torch.tensor, which would allocate on the device without asking the dispatch mode."""
    return make(data, **options).to(device)


torch.tensor = from_numbers


def dispatch(function, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    here = any(isinstance(tensor, Elsewhere) for tensor in tensors)
    wanted = kwargs.get("device")
    if not here and getattr(wanted, "type", "") != DEVICE.type:
        return function(*args, **kwargs)
    packet, first = function.overloadpacket, bool(args) and isinstance(args[0], Elsewhere)
    mixed = here and any(tensor.ndim and not isinstance(tensor, Elsewhere) for tensor in tensors)
    written = function._schema.is_mutable and isinstance(args[0], torch.Tensor) and not first
    if (mixed or written) and not (packet is aten.copy_ or (packet in MIXING and first)):
        raise RuntimeError(f"{function} is given tensors on two devices")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{function} is given a generator of another device")
    plain, keywords = tree_map_only(Elsewhere, lambda tensor: tensor.content, (args, kwargs))
    result = function(*plain, **(keywords | {"device": "cpu"} if wanted else keywords))
    if (wanted and wanted.type == "cpu") or (packet is aten.copy_ and not first):
        return result
    result = tree_map_only(torch.Tensor, Elsewhere, result)
    return return_and_correct_aliasing(function, args, kwargs, result) if here else result


class Pretending(TorchDispatchMode):
    """Inside it, tensors can be made on the device and moved there."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})
