"""Limits on a config's size and depth, checked on the parser's events before anything is built."""

from collections.abc import Iterable
from dataclasses import dataclass

import yaml

from sb3_ext.errors import InputError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32


@dataclass
class _Extent:
    """What a node amounts to once its aliases are expanded."""

    size: int = 1
    depth: int = 0
    anchor: str | None = None


def check_limits(events: Iterable[yaml.Event], name: str) -> None:
    anchors: dict[str | None, _Extent] = {}
    unfinished = [_Extent()]
    total = 0
    for event in events:
        where = f"{name}:{event.start_mark.line + 1 if event.start_mark else 1}"
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.pop(event.anchor, None)
            unfinished.append(_Extent(depth=1, anchor=event.anchor))
            total, depth = total + 1, len(unfinished) - 1
        elif (node := _finished_node(event, unfinished, anchors, where)) is not None:
            anchors[node.anchor] = node
            parent = unfinished[-1]
            parent.size, parent.depth = parent.size + node.size, max(parent.depth, node.depth + 1)
            total += 0 if isinstance(event, yaml.CollectionEndEvent) else node.size
            depth = len(unfinished) - 1 + node.depth
        else:
            continue
        if depth > MAX_DEPTH:
            raise InputError(f"{where}: a config may be nested at most {MAX_DEPTH} deep")
        if total > MAX_BYTES:
            raise InputError(f"{where}: the aliases expand past 1 MB, the limit for a config")


def _finished_node(
    event: yaml.Event, unfinished: list[_Extent], anchors: dict[str | None, _Extent], where: str
) -> _Extent | None:
    if isinstance(event, yaml.ScalarEvent):
        return _Extent(size=len(event.value) + 1, anchor=event.anchor)
    if isinstance(event, yaml.CollectionEndEvent):
        return unfinished.pop()
    if isinstance(event, yaml.AliasEvent):
        if event.anchor not in anchors:
            raise InputError(f"{where}: *{event.anchor} must come after the whole block marked &{event.anchor}")
        return anchors[event.anchor]
    return None
