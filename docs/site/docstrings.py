"""Tells Griffe, the parser behind mkdocstrings, of two ways in which our docstrings differ from Google's style."""

import re
import textwrap
from typing import Any

import griffe

EXAMPLE = re.compile(r"^Example:\n((?: {4}.*\n?|\n(?= {4}))+)", re.MULTILINE)


def _fenced(example: re.Match[str]) -> str:
    code = textwrap.dedent(example[1]).rstrip()
    return f"**Example:**\n\n```{'pycon' if code.startswith('>>>') else 'python'}\n{code}\n```\n"


class Conventions(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """An `Example:` section is code, not prose."""
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(_fenced, obj.docstring.value)

    def on_attribute_instance(self, *, attr: griffe.Attribute, agent: Any, **_: Any) -> None:
        """The comment at the end of its line describes a constant or a field."""
        if not attr.docstring and attr.endlineno and not agent.current.is_function:
            comment = agent.code.split("\n")[attr.endlineno - 1].partition("  # ")[2]
            if comment and not comment.startswith(("type:", "noqa")):
                attr.docstring = griffe.Docstring(comment, parent=attr)
