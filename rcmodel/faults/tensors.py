"""The tensors that a model holds in memory."""

from torch import ScriptObject, Tensor, nn


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return every parameter and buffer, non-persistent ones too, in `state_dict` order.

    Tied tensors, whether one object or several views of the same elements, appear once under their first name.
    """
    return find_tensors_and_ties(module)[0]


def find_tensors_and_ties(module: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return `named_tensors`, and a mapping from each further name of a tied tensor to its first name."""
    tensors: dict[str, Tensor] = {}
    ties: dict[str, str] = {}
    names_by_address: dict[int, tuple[str, ...]] = {}

    def add_tensor(name: str, tensor: Tensor) -> None:
        address = _get_address(tensor)
        names_at_address = names_by_address.get(address, ())
        for other in names_at_address:
            if _cover_same_bytes(tensor, tensors[other]):
                ties[name] = other
                return
        names_by_address[address] = (*names_at_address, name)
        tensors[name] = tensor

    # torch's own generators walk the tree twice and hash each tensor in Python, which costs several times more.
    def visit_module(owner: nn.Module, prefix: str, ancestors: tuple[int, ...]) -> None:
        for table in (owner._parameters, owner._buffers):
            if table:
                for name, tensor in table.items():
                    if tensor is not None:
                        add_tensor(prefix + name, tensor)
        if owner._modules:
            ancestors = (*ancestors, id(owner))
            for name, child in owner._modules.items():
                if child is not None and id(child) not in ancestors:
                    visit_module(child, f"{prefix}{name}.", ancestors)

    visit_module(module, "", ())
    return tensors, ties


def find_packed_layer(module: nn.Module) -> str | None:
    """Return the name of a layer whose weights are in an opaque object, as in `torch.ao` modules, or None."""
    for name, layer in module.named_modules():
        if ScriptObject in map(type, vars(layer).values()):  # many times faster than isinstance on this type
            return name.removesuffix("_packed_params").rstrip(".") or type(module).__name__
    return None


def _get_address(tensor: Tensor) -> int:
    """Return the data pointer, or a unique negative key for an empty, meta, sparse or lazy tensor."""
    try:
        return tensor.data_ptr() or -id(tensor)
    except (RuntimeError, ValueError):
        return -id(tensor)


def _cover_same_bytes(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors that start at one address cover the same bytes, in whatever order."""
    return first is second or (first.device == second.device and _compute_layout(first) == _compute_layout(second))


def _compute_layout(tensor: Tensor) -> list[tuple[int, int]]:
    """Return (stride in bytes, count) pairs, smallest stride first, with contiguous dimensions merged."""
    width = tensor.element_size()
    layout = [(1, width)]
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride:
            step, count = layout[-1]
            if stride * width == step * count:
                layout[-1] = (step, count * size)
            else:
                layout.append((stride * width, size))
    return layout
