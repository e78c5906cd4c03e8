"""MkDocs hooks: the site has the repository's layout, and the page of commands gets the real `--help` texts."""

import io
import os
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from mkdocs.structure.files import File, Files, InclusionLevel
from pygments.formatters import HtmlFormatter

ROOT = Path(__file__).resolve().parents[2]
PAGES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*.md", "docs/images/*", "docs/site/*.css")
# What else a page may link to. Each becomes a page that shows the file, or lists the folder.
SOURCES = ("LICENSE", "CITATION.cff", "examples", "examples/*.py")


class Source(File):
    def is_documentation_page(self) -> bool:
        return True


def _matching(patterns: tuple[str, ...]) -> list[str]:
    return sorted(path.relative_to(ROOT).as_posix() for pattern in patterns for path in ROOT.glob(pattern))


def on_files(files: Files, config: Any) -> Files:
    """Names each file by its path from the root, so that one relative link works in the repository and in the site."""
    found = [file for file in files if file.src_dir != config.docs_dir]  # the theme's
    found += [File(name, str(ROOT), config.site_dir, False) for name in _matching(PAGES)]
    found.append(File.generated(config, "pygments.css", content=HtmlFormatter().get_style_defs(".highlight")))
    for name in (sources := _matching(SOURCES)):
        if (path := ROOT / name).is_dir():
            body = "\n".join(f"- [`{each}`]({each})" for each in sources if each.startswith(f"{name}/"))
        else:
            body = f"````{'python' if path.suffix == '.py' else 'text'}\n{path.read_text(encoding='utf-8')}````"
        source = Source.generated(config, name, content=f"# {name}\n\n{body}", inclusion=InclusionLevel.NOT_IN_NAV)
        source.dest_uri = f"{name}.html"
        found.append(source)
    return Files(found)


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri != "docs/commands.md":
        return markdown
    sys.path.insert(0, str(ROOT))
    from cibext.cli import main
    from cibext.vqa._commands import COMMANDS

    for command in "", "bench", "doctor", *COMMANDS:
        with redirect_stdout(io.StringIO()) as text, patch.dict(os.environ, COLUMNS="100"), suppress(SystemExit):
            main([*command.split(), "--help"])
        markdown += f"\n## cibext {command}\n\n```text\n{text.getvalue()}```\n"
    return markdown
