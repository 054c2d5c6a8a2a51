"""Pytree registration of problems and their components."""

from collections.abc import Hashable
from typing import Any, ClassVar, Self

import jax

# The attribute names in their order of assignment, and the static attributes as (name, value) pairs.
type StaticData = tuple[tuple[str, ...], tuple[tuple[str, Hashable], ...]]


class PytreeNode:
    """A base class whose subclasses are pytrees, with the attributes in `_data_fields` as children.

    All other attributes are static, and must be hashable. Unflattening does not call `__init__`, so it
    accepts any leaves and validates none.
    """

    _data_fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_pytree_with_keys_class(cls)

    def _is_data_field(self, name: str) -> bool:
        return name in self._data_fields

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], StaticData]:
        children = []
        static_attributes = []
        for name, value in vars(self).items():
            if self._is_data_field(name):
                children.append((jax.tree_util.GetAttrKey(name), value))
            else:
                static_attributes.append((name, value))
        return children, (tuple(vars(self)), tuple(static_attributes))

    @classmethod
    def tree_unflatten(cls, static_data: StaticData, children: Any) -> Self:
        names, static_attributes = static_data
        static_values = dict(static_attributes)
        remaining_children = iter(children)
        node = object.__new__(cls)
        for name in names:
            setattr(node, name, static_values[name] if name in static_values else next(remaining_children))
        return node
