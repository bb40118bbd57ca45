"""Temporary interception of each module's `forward`, without changing its result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

from torch import jit, nn

Handler = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

# These have a fused path that never calls their children, and tracing disables that path.
_FUSED_MODULE_TYPES = (nn.TransformerEncoderLayer, nn.MultiheadAttention)


def has_hooks(module: nn.Module) -> bool:
    """Return whether a forward hook, local or global, runs when `module` is called."""
    torch_module = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )


def is_compiled(module: nn.Module) -> bool:
    """Return whether `module` may run without calling its children from Python."""
    return bool(isinstance(module, jit.ScriptModule) or module._compiled_call_impl or hasattr(module, "_orig_mod"))


def find_traceable_modules(model: nn.Module) -> list[nn.Module]:
    """Return the modules whose calls are the same with and without tracing."""
    hidden_ids = {
        id(descendant)
        for module in model.modules()
        if isinstance(module, _FUSED_MODULE_TYPES) and not any(map(has_hooks, module.modules()))
        for child in module.children()
        for descendant in child.modules()
    }
    return [module for module in model.modules() if id(module) not in hidden_ids]


@contextmanager
def intercept_forward(modules: list[nn.Module], handler: Handler) -> Iterator[None]:
    """Redirect each `forward` to `handler(module, forward, args, kwargs)`. The module's hooks still run."""

    def call_handler(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return handler(module, forward, args, kwargs)

    instance_forwards = [vars(module).get("forward") for module in modules]
    try:
        for module in modules:
            vars(module)["forward"] = update_wrapper(partial(call_handler, module, module.forward), module.forward)
        yield
    finally:
        for module, forward in zip(modules, instance_forwards, strict=True):
            if forward is None:
                vars(module).pop("forward", None)
            else:
                vars(module)["forward"] = forward
