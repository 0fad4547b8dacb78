"""Inspecting and overriding the nodes of a LazyConfig."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from detectron2.utils.registry import locate
from omegaconf import DictConfig, ListConfig, OmegaConf

from plate_det2.config.lazy_upgrade import MOVED_KEYS, is_legacy_config
from plate_det2.errors import InputError


def get_target(node: Any) -> Any:
    """Return the callable that `node` instantiates, or None."""
    target = node.get("_target_") if isinstance(node, DictConfig) else None
    return locate(target) if isinstance(target, str) else target


def iter_nodes(node: Any) -> Iterator[DictConfig]:
    """Yield `node` and every mapping below it."""
    if isinstance(node, DictConfig):
        yield node
    if OmegaConf.is_config(node):
        for child in node.values() if isinstance(node, DictConfig) else node:
            yield from iter_nodes(child)


def find_nodes(node: Any, base_class: type) -> list[DictConfig]:
    """Return the nodes, from `node` down, whose target is `base_class` or a subclass of it."""
    pairs = ((child, get_target(child)) for child in iter_nodes(node))
    return [
        child
        for child, target in pairs
        if inspect.isclass(target) and issubclass(target, base_class)
    ]


def get_signatures(node: DictConfig) -> list[Mapping[str, inspect.Parameter]]:
    """Return the parameters of the node's target, and of each of its base classes."""
    target = get_target(node)
    candidates = getattr(target, "__mro__", [target])[:-1] or [target]
    return [inspect.signature(item).parameters for item in candidates if callable(item)]


def apply_override(cfg: DictConfig, assignment: str, optional_keys: Collection[str]) -> None:
    """Set "key=value". The key must be in `cfg` or `optional_keys`, or be its target's argument.

    Hydra's parser is not used, since it rejects paths with spaces or accents.
    """
    key, equals, text = assignment.partition("=")
    if not equals:
        raise InputError(f"Overrides of a .py config look like key=value, not {assignment}.")
    parent_key, _, name = key.rpartition(".")
    parent = OmegaConf.select(cfg, parent_key) if parent_key else cfg
    if not (key in optional_keys and not is_legacy_config(cfg)) and not _accepts_key(parent, name):
        hints = [f" It is now {new}." for old, new in MOVED_KEYS.items() if key.startswith(old)]
        raise InputError(f"The config has no key {key}.{''.join(hints)}")
    value: Any
    is_name_list = name == "names" and text.startswith(("[", "("))
    if isinstance(OmegaConf.select(cfg, key), str) and not is_name_list:
        value = text.strip("'\"")
    else:
        if text.startswith("(") and text.endswith(")"):
            text = f"[{text[1:-1]}]"
        value = None if text == "None" else OmegaConf.from_dotlist([f"value={text}"]).value
    OmegaConf.update(cfg, key, value, merge=False)


def _accepts_key(node: Any, name: str) -> bool:
    if isinstance(node, ListConfig):
        return name.isdigit() and int(name) < len(node)
    if not isinstance(node, DictConfig):
        return False
    return name in list(node) or any(name in parameters for parameters in get_signatures(node))
