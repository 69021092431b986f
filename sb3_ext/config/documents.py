"""YAML files as plain data, with the line of every key. Tags are read as data, and nothing is constructed."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from sb3_ext.errors import InputError
from sb3_ext.storage.numbers import DECIMAL_NUMBER, EXPONENT_NUMBER, decimal_number, exponent_number
from sb3_ext.storage.records import decode_text

KeyPath = tuple[str, ...]
PYTHON_OBJECT = "<python object>"
MAX_BYTES = 1_000_000
MAX_DEPTH = 32

_TAG = "tag:yaml.org,2002:"
_ORDERED_DICT = f"{_TAG}python/object/apply:collections.OrderedDict"
_SCALAR_TAGS = {f"{_TAG}{name}" for name in ("str", "int", "float", "bool", "null")}
_EXPONENT_TAG = "!exponent"
_DECIMAL_TAG = "!decimal"  # numbers that YAML 1.1 takes for text, such as 080 and -.5
_NUMBER_TAGS = (f"{_TAG}int", f"{_TAG}float")
_RUN_FILES = ("args.yml", "config.yml")


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """YAML 1.1 reads `1e-4` and `None` as text; this reads them as Python does."""


class _Dumper(yaml.SafeDumper):
    """Writes every value in full, with no anchors."""

    def ignore_aliases(self, data: object) -> bool:
        return True


for _side in (_Loader, _Dumper):  # the dumper must know them too, to quote such text
    _side.add_implicit_resolver(_EXPONENT_TAG, EXPONENT_NUMBER, list("+-.0123456789"))
    _side.add_implicit_resolver(_DECIMAL_TAG, DECIMAL_NUMBER, list("+-.0123456789"))
    _side.add_implicit_resolver(f"{_TAG}null", re.compile("^None$"), ["N"])


class Fault(NamedTuple):
    """Something wrong in one place of a file whose other parts can still be read."""

    path: KeyPath
    message: str


@dataclass
class Document:
    """A file's data, with where each key stands and what is wrong in it.

    :param stored: it is a run's own file, where what a Python config left behind reads as `PYTHON_OBJECT`
    :param typed: a person wrote it, so `080` is a number; a YAML 1.1 dumper writes the text "080" that way
    """

    name: str
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    inherited: set[KeyPath] = field(default_factory=set)  # keys that came through `<<:`
    stored: bool = False
    typed: bool = False
    faults: list[Fault] = field(default_factory=list)

    def faults_in(self, key: str) -> list[Fault]:
        return [fault for fault in self.faults if fault.path[:1] == (key,)]

    def where(self, *path: str) -> str:
        """The file and line of the key at `path`, as a message begins."""
        return f"{self.name}:{self.lines[path]}" if path in self.lines else self.name


# Reading


def read_document(path: Path, stored: bool = False, *, keep_faults: bool = False) -> Document:
    """Read a YAML file of at most 1 MB. The other arguments are those of `parse_document`."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path}: a config may be at most 1 MB")
    is_dumped = stored or (path.name in _RUN_FILES and path.with_name("args.yml").exists())
    return parse_document(decode_text(raw, path), str(path), stored, typed=not is_dumped, keep_faults=keep_faults)


def parse_document(
    text: str, name: str, stored: bool = False, *, typed: bool = False, keep_faults: bool = False
) -> Document:
    """Parse YAML text, which errors call `name`. `Document` says what `stored` and `typed` mean.

    With `keep_faults`, a fault in one key or value is listed in the document and not raised.
    """
    text = re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    text = re.sub(r"^(```\w*|[ \t]+)$", "", text, flags=re.MULTILINE)  # Markdown's fence, or a tab on an empty line
    document = Document(name, stored=stored, typed=typed)
    try:
        _check_limits(yaml.parse(text, _Loader), name)
        root = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise InputError(_syntax_message(error, text, name)) from error
    except (yaml.YAMLError, UnicodeError) as error:
        raise InputError(f"{name}: not a text file: it holds control characters") from error
    document.data = root and _build(root, (), document)
    if document.faults and not keep_faults:
        raise InputError(document.faults[0].message)
    return document


def _syntax_message(error: yaml.MarkedYAMLError, text: str, name: str) -> str:
    lines = text.split("\n")
    mark = error.problem_mark or error.context_mark
    line = min(mark.line if mark else 0, len(lines) - 1)
    if re.match(r" *\t", lines[line]):
        return f"{name}:{line + 1}: a tab in the indentation. YAML indents with spaces only."
    before = "".join(lines[:line]) + lines[line][: mark.column if mark else 0]
    open_brackets = sum(map(before.count, "[{")) - sum(map(before.count, "]}"))
    if open_brackets > MAX_DEPTH:  # libyaml looks ahead, and can meet its own limit before we meet ours
        return f"{name}:{line + 1}: a config may be nested at most {MAX_DEPTH} deep"
    context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
    return f"{name}:{line + 1}: not valid YAML: {error.problem}{context}. Check indentation, colons and brackets."


# Limits on size and depth


@dataclass
class _Extent:
    """What a node amounts to once its aliases are expanded."""

    size: int = 1
    depth: int = 0
    anchor: str | None = None


def _check_limits(events: Iterable[yaml.Event], name: str) -> None:
    """Refuse a document that is too deep or too large, from the parser's events, before anything is built."""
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


# From nodes to plain data


def _build(node: yaml.Node, path: KeyPath, document: Document) -> object:
    if isinstance(node, yaml.ScalarNode):
        return _scalar(node, path, document)
    if node.tag in (f"{_TAG}map", _ORDERED_DICT):
        return _mapping(node, path, document)
    if isinstance(node, yaml.SequenceNode) and node.tag in (f"{_TAG}seq", f"{_TAG}python/tuple"):
        document.lines |= {(*path, str(i)): item.start_mark.line + 1 for i, item in enumerate(node.value)}
        items = [_build(item, (*path, str(i)), document) for i, item in enumerate(node.value)]
        return items if node.tag == f"{_TAG}seq" else tuple(items)
    return _unsupported(node, path, document)


def _unsupported(node: yaml.Node, path: KeyPath, document: Document) -> str:
    if not document.stored:
        _refuse(node, path, document, f"the tag {node.tag.replace(_TAG, '!!')} is not supported. Write plain data.")
    return PYTHON_OBJECT


def _scalar(node: yaml.ScalarNode, path: KeyPath, document: Document) -> object:
    if node.tag.startswith(f"{_TAG}python/name:"):
        return node.tag.rpartition(":")[2]
    if node.tag in (f"{_TAG}timestamp", f"{_TAG}value"):
        return node.value
    if node.tag in _NUMBER_TAGS and ":" in node.value:  # YAML 1.1 would read 1:30 in base 60
        return node.value
    if node.tag not in (*_SCALAR_TAGS, _EXPONENT_TAG, _DECIMAL_TAG):
        return _unsupported(node, path, document)
    try:
        if node.tag == _EXPONENT_TAG:
            return exponent_number(node.value)
        if node.tag == _DECIMAL_TAG:
            return decimal_number(node.value) if document.typed else node.value
        if node.tag == f"{_TAG}int" and DECIMAL_NUMBER.match(node.value):  # and 010 in base 8
            return int(node.value.replace("_", ""))
        return yaml.constructor.SafeConstructor().construct_object(node)
    except (ValueError, KeyError, IndexError):
        kind = node.tag.removeprefix(_TAG).lstrip("!")
        _refuse(node, path, document, f"{node.value[:40]!r} is not a valid {kind}.")
        return None


def _key(node: yaml.ScalarNode, path: KeyPath, document: Document) -> object:
    """A key such as `on` or `no` is a name, though YAML 1.1 makes it true or false."""
    if node.tag == f"{_TAG}bool" and node.value.lower() not in ("true", "false"):
        return node.value
    return _scalar(node, path, document)


def _mapping(node: yaml.Node, path: KeyPath, document: Document) -> dict[object, object]:
    merged: dict[object, object] = {}
    own: dict[object, tuple[int, yaml.Node]] = {}
    for key_node, value_node in _pairs(node, path, document):
        if key_node.tag == f"{_TAG}merge":
            sources = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
            for source in reversed(sources):  # the first source wins
                merged |= _mapping(source, path, document)
        elif not isinstance(key_node, yaml.ScalarNode):
            _refuse(key_node, path, document, "a key must be a name, not a list or a mapping.")
        elif (key := _key(key_node, path, document)) in own:
            reason = f"duplicate key {key!r}, first given on line {own[key][0]}. Keep one."
            _refuse(key_node, (*path, str(key)), document, reason)
        else:
            own[key] = key_node.start_mark.line + 1, value_node
    document.inherited |= {(*path, str(key)) for key in merged}
    for key, (line, value_node) in own.items():
        document.lines[*path, str(key)] = line
        document.inherited.discard((*path, str(key)))
        merged[key] = _build(value_node, (*path, str(key)), document)
    return merged


def _pairs(node: yaml.Node, path: KeyPath, document: Document) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    """Key and value nodes of a mapping, or of the list of pairs in which the zoo saves a run's config."""
    match node:
        case yaml.MappingNode():
            yield from node.value
        case yaml.SequenceNode(value=[yaml.SequenceNode(value=pairs)]) if node.tag == _ORDERED_DICT and all(
            isinstance(pair, yaml.SequenceNode) and len(pair.value) == 2 for pair in pairs
        ):
            yield from (pair.value for pair in pairs)
        case _:
            _refuse(node, path, document, "expected a mapping.")


def _refuse(node: yaml.Node, path: KeyPath, document: Document, reason: str) -> None:
    document.faults.append(Fault(path, f"{document.name}:{node.start_mark.line + 1}: {reason}"))


# Writing


def dump_yaml(data: object) -> str:
    """YAML that `read_document` reads back as `data`. A Python config's live objects leave a marker."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, default_flow_style=False)


def plain(value: object) -> Any:
    """`value` as JSON holds it: tuples become lists, classes their import paths, and other live objects a marker."""
    return json.loads(json.dumps(parse_document(dump_yaml([value]), "value").data))[0]


def _represent_other(dumper: _Dumper, value: object) -> yaml.Node:
    if isinstance(value, dict):
        return dumper.represent_dict(dict(value))
    if isinstance(value, Path):
        return dumper.represent_str(str(value))
    if hasattr(value, "tolist") and not isinstance(value, type):
        return dumper.represent_data(value.tolist())
    path = f"{value.__module__}.{value.__qualname__}" if isinstance(value, type) else "<"
    return dumper.represent_str(PYTHON_OBJECT if "<" in path or path.startswith("__main__") else path)


_Dumper.add_multi_representer(object, _represent_other)
_Dumper.add_representer(tuple, lambda dumper, value: dumper.represent_sequence(f"{_TAG}python/tuple", value, True))
