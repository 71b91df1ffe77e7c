"""Let the user's own function train a student."""

from collections.abc import Callable

import onnx_ir as ir
from torch import nn

from compressnas.errors import InputError
from compressnas.execution.module import GraphModule
from compressnas.graph import nodes

type Train = Callable[[GraphModule], nn.Module | None]


def trained_by(train: Train, model: ir.Model, baked_batch: int | None) -> ir.Model:
    """The model with the weights that come back. Only weights may change, since its shapes were timed."""
    module = GraphModule(nodes.copy(model), baked_batch)
    returned = train(module)
    if returned is not None:
        within = returned.modules() if isinstance(returned, nn.Module) else ()
        found = next((inner for inner in within if isinstance(inner, GraphModule)), None)
        if found is None:
            raise InputError(
                f"train returned a {type(returned).__name__}; return the module that it was given, or None."
            )
        module = found
    result = GraphModule(nodes.copy(model), baked_batch)
    try:
        result.load_state_dict(module.state_dict())
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()  # The first line only says that loading failed.
        raise InputError(f"train changed the module's parameters, and may change only their values: {cause}") from error
    for name, weight in result.named_parameters():
        if not weight.isfinite().all():
            raise InputError(f"train left NaN or infinity in '{name}'; lower its learning rate.")
    result.store()
    return result.model
