"""Writes reference.md from the signatures and docstrings of every public name: `make docs`.

It reads the source and imports nothing, so it needs no build, and no version of Python or torch changes the page.
A constant or an attribute is described by the comment at the end of its line.
"""

import ast
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "reference.md"
MODULES = [
    "cibext",
    "cibext.nn",
    "cibext.backbones",
    "cibext.backbones.models",
    "cibext.dvqa",
    "cibext.reference",
    "cibext.vqa",
    "cibext.vqa.shapes",
]
TWINS = "cibext.reference"  # only listed: each has the signature of its op
SECTIONS = {"Args:": "Argument", "Attributes:": "Attribute"}
WIDTH = 100  # of a signature on one line
HEADER = """# API reference

<!-- Written by `make docs` from the docstrings. Edit those, not this page. -->

Examples assume that `math`, `torch`, `cibext` and the names of their own module are imported.
The commands are described by `cibext COMMAND --help`."""


class Undocumented(Exception):
    """Public names have no docstring."""


@dataclass(frozen=True)
class Module:
    name: str
    package: str
    source: str
    tree: ast.Module

    def text(self, node: ast.AST) -> str:
        """The node as it is written, on one line. `ast.unparse` would vary with the version of Python."""
        return " ".join((ast.get_source_segment(self.source, node) or "").split())

    def comment(self, node: ast.stmt) -> str:
        line = self.source.split("\n")[(node.end_lineno or node.lineno) - 1]
        words = line.encode()[node.end_col_offset :].decode().strip().removeprefix("# ")  # the offset counts bytes
        return "" if words.startswith(("type:", "noqa")) else words

    @property
    def public(self) -> list[str]:
        names = next(node for node in self.tree.body if _name(node) == "__all__")
        assert isinstance(names, ast.Assign)
        return sorted(ast.literal_eval(names.value), key=str.lower)


@dataclass(frozen=True)
class Definition:
    module: Module
    node: ast.stmt
    doc: str


def _path(module: str) -> Path:
    path = ROOT.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@cache
def _load(name: str) -> Module:
    path = _path(name)
    source = path.read_text(encoding="utf-8")
    return Module(name, name if path.name == "__init__.py" else name.rpartition(".")[0], source, ast.parse(source))


def _name(node: ast.stmt) -> str:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return ""


def _definitions(module: Module, body: list[ast.stmt]) -> dict[str, Definition]:
    found: dict[str, Definition] = {}
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            if any(module.text(each).endswith(".setter") for each in node.decorator_list):
                continue
            doc = ast.get_docstring(node) or ""
        else:
            doc = module.comment(node)
        if name := _name(node):
            found[name] = Definition(module, node, doc)
    return found


@cache
def _find(module_name: str, name: str) -> Definition | None:
    """Where a module's name is defined, following its imports. None if that is outside the package."""
    module = _load(module_name)
    if found := _definitions(module, module.tree.body).get(name):
        return found
    for node in ast.walk(module.tree):
        if isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), module.package)
            for alias in node.names:
                if (alias.asname or alias.name) == name and origin.split(".")[0] == MODULES[0]:
                    return _find(origin, alias.name)
    return None


def _lineage(item: Definition) -> Iterator[Definition]:
    """A class, then its bases in the package."""
    yield item
    for base in getattr(item.node, "bases", []):
        if found := _find(item.module.name, item.module.text(base)):
            yield from _lineage(found)


def _body(item: Definition) -> dict[str, Definition]:
    return _definitions(item.module, item.node.body) if isinstance(item.node, ast.ClassDef) else {}


def _decorators(item: Definition) -> set[str]:
    return {item.module.text(each).partition("(")[0] for each in getattr(item.node, "decorator_list", [])}


def _parameter(module: Module, name: str, annotation: ast.expr | None, default: ast.expr | None) -> str:
    typed = f"{name}: {module.text(annotation)}" if annotation else name
    return f"{typed}{' = ' if annotation else '='}{module.text(default)}" if default else typed


def _parameters(item: Definition) -> list[str]:
    assert isinstance(item.node, ast.FunctionDef)
    args = item.node.args

    def show(arg: ast.arg, default: ast.expr | None = None, stars: str = "") -> str:
        return _parameter(item.module, stars + arg.arg, arg.annotation, default)

    positional = [*args.posonlyargs, *args.args]
    defaults: list[ast.expr | None] = [None] * (len(positional) - len(args.defaults))
    shown = list(map(show, positional, [*defaults, *args.defaults]))
    if args.posonlyargs:
        shown.insert(len(args.posonlyargs), "/")
    if args.vararg or args.kwonlyargs:
        shown.append(show(args.vararg, stars="*") if args.vararg else "*")
    shown += map(show, args.kwonlyargs, args.kw_defaults)
    if args.kwarg:
        shown.append(show(args.kwarg, stars="**"))
    return [each for each in shown if each not in ("self", "cls")]


def _constructor(item: Definition) -> list[str]:
    """The parameters of the nearest `__init__`, or else the fields."""
    fields: dict[str, str] = {}
    for each in _lineage(item):
        if init := _body(each).get("__init__"):
            return _parameters(init)
    if _is_record(item):
        for each in reversed(list(_lineage(item))):
            for name, member in _body(each).items():
                if isinstance(node := member.node, ast.AnnAssign) and not name.startswith("_"):
                    fields[name] = _parameter(each.module, name, node.annotation, _default(each.module, node.value))
    by_keyword = any("kw_only=True" in item.module.text(each) for each in getattr(item.node, "decorator_list", []))
    return [*["*"] * by_keyword, *fields.values()]


def _default(module: Module, value: ast.expr | None) -> ast.expr | None:
    if isinstance(value, ast.Call) and module.text(value.func) == "field":
        given = {each.arg: each.value for each in value.keywords}
        return value if "default_factory" in given else given.get("default")
    return value


def _is_record(item: Definition) -> bool:
    """Whether a class takes its annotated attributes as arguments."""
    makers = {"dataclass", "NamedTuple", "BertConfig"}
    return any(
        makers & {*_decorators(each), *map(each.module.text, getattr(each.node, "bases", []))}
        for each in _lineage(item)
    )


def _signature(name: str, item: Definition) -> str:
    node, text = item.node, item.module.text
    if isinstance(node, ast.ClassDef):
        name, parameters, result = f"class {name}", _constructor(item), ""
    else:
        assert isinstance(node, ast.FunctionDef)
        if _decorators(item) & {"property", "cached_property"}:
            return f"{name}: {text(node.returns)}" if node.returns else name
        parameters, result = _parameters(item), f" -> {text(node.returns)}" if node.returns else ""
    line = f"{name}({', '.join(parameters)}){result}"
    return line if len(line) <= WIDTH else "\n".join([f"{name}(", *(f"    {p}," for p in parameters), f"){result}"])


def _table(kind: str, meanings: dict[str, str]) -> str:
    rows = [
        f"| `{names.replace(', ', '`, `')}` | {words.replace('|', '&#124;')} |" for names, words in meanings.items()
    ]
    return "\n".join([f"| {kind} | Meaning |", "|---|---|", *rows])


def _markdown(doc: str) -> str:
    """Docstrings are Markdown already, but for their examples and their `Args:` and `Attributes:` sections."""
    paragraphs = []
    for paragraph in re.split(r"\n\n(?! {8})", doc):  # a blank line inside an example's class does not end it
        title, _, rest = paragraph.partition("\n")
        rest = textwrap.dedent(rest)
        if title in SECTIONS:
            entries = [" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?=\S)", rest)]
            paragraph = _table(SECTIONS[title], {names: words for names, _, words in entries})
        elif title == "Example:":
            paragraph = f"```{'pycon' if rest.startswith('>>>') else 'py'}\n{rest}\n```"
        elif title.startswith(">>>"):
            paragraph = f"```pycon\n{paragraph}\n```"
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def _constant(name: str, item: Definition) -> str:
    value = getattr(item.node, "value", None)
    shown = f"{name} = {item.module.text(value)}" if isinstance(value, ast.Constant) else name
    return f"- `{shown}`: {item.doc}" if item.doc else f"- `{shown}`"


def _link(label: str, heading: str) -> str:
    return f"[`{label}`](#{heading.replace('.', '').lower()})"


def _members(item: Definition, homes: dict[ast.stmt, str]) -> dict[str, Definition]:
    """A class's public methods, properties and documented attributes, less those that a public base describes."""
    members: dict[str, Definition] = {}
    described: set[str] = set()
    for each in reversed(list(_lineage(item))):
        for name, member in _body(each).items():
            if name.startswith("_") or name == "extra_repr":
                continue
            if each is not item and each.node in homes:
                described.add(name)
                members.pop(name, None)
            elif member.doc:
                members[name] = member
            elif isinstance(member.node, ast.FunctionDef) and name not in described:
                members[name] = Definition(member.module, member.node, members[name].doc if name in members else "")
    return members


def _entry(path: str, item: Definition, homes: dict[ast.stmt, str], missing: list[str]) -> Iterator[str]:
    name = path.rpartition(".")[2]
    yield f"### `{path}`"
    yield f"```py\n{_signature(name, item)}\n```"
    if not item.doc:
        missing.append(path)
    yield _markdown(item.doc)
    for base in list(_lineage(item))[1:]:
        if base.node in homes:
            yield f"It also has the members of {_link(_name(base.node), homes[base.node])}."
    members = _members(item, homes)
    attributes = {key: each for key, each in members.items() if not isinstance(each.node, ast.FunctionDef)}
    if attributes:
        yield _table("Attribute", {key: each.doc for key, each in attributes.items()})
    for key, member in members.items():
        if key not in attributes:
            if not member.doc:
                missing.append(f"{path}.{key}")
            yield from (f"#### `{name}.{key}`", f"```py\n{_signature(key, member)}\n```", _markdown(member.doc))


def page() -> str:
    """The whole page. A name that several modules export is described under the first."""
    exports: dict[str, dict[str, Definition]] = {module: {} for module in MODULES}
    homes: dict[ast.stmt, str] = {}
    for module in MODULES:
        for name in _load(module).public:
            if (path := f"{module}.{name}") not in MODULES:
                if (item := _find(module, name)) is None:
                    raise LookupError(f"{path} has no definition, or is a module that MODULES does not list")
                exports[module][name] = item
                is_constant = not isinstance(item.node, ast.FunctionDef | ast.ClassDef)
                homes.setdefault(item.node, module if is_constant else path)

    missing: list[str] = []
    index, sections = ["| Module | Names |", "|---|---|"], []
    for module, items in exports.items():
        if not (doc := ast.get_docstring(_load(module).tree) or ""):
            missing.append(module)
        sections += [f"## `{module}`", _markdown(doc)]
        links = [_link(name, f"cibext.{name}" if module == TWINS else homes[item.node]) for name, item in items.items()]
        index.append(f"| {_link(module, module)} | {', '.join(links)} |")
        if constants := [_constant(name, item) for name, item in items.items() if homes[item.node] == module]:
            sections += ["Its constants are:", "\n".join(constants)]
        for name, item in items.items():
            if module != TWINS and homes[item.node] == (path := f"{module}.{name}"):
                sections += _entry(path, item, homes, missing)
        if module == TWINS:
            sections.append(f"There is one for each of {', '.join(links)}.")
            missing += [f"{module}.{name}" for name, item in items.items() if not item.doc]
    if missing:
        raise Undocumented(f"These public names have no docstring: {', '.join(missing)}")
    return "\n\n".join([HEADER, "\n".join(index), *sections]) + "\n"


if __name__ == "__main__":
    try:
        PAGE.write_text(page(), encoding="utf-8")
    except Undocumented as error:
        sys.exit(str(error))
