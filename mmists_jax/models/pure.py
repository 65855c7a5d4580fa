"""A Flax module as a pure function of its named parameters."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import jax
from flax import nnx

Module = TypeVar("Module", bound=nnx.Module)


class PureModule(Generic[Module]):
    """Splits `module` into its graph and `initial`, its parameters by dotted name."""

    def __init__(self, module: Module) -> None:
        self._graph, state = nnx.split(module)
        leaves, self._structure = jax.tree.flatten_with_path(state)
        self.initial = {
            jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf
            for path, leaf in leaves
        }

    def build_model(self, parameters: Mapping[str, Any]) -> Module:
        """Returns the module with `parameters`, which has the keys of `initial`."""
        leaves = [parameters[name] for name in self.initial]
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, leaves))
