"""Write docs/api.md from the public signatures and docstrings: python -m tools.api_reference"""

import inspect
import textwrap
from pathlib import Path
from typing import Any

import seqmix

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
_HEAD = """# API reference

`python -m tools.api_reference` generates this page from the docstrings. [Conventions](conventions.md) has the layouts
and rules that all operators share.
"""


def _signature(name: str, x: Any) -> str:
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(x).parameters.values()]
    return textwrap.fill(
        f"{name}{inspect.Signature(parameters)}", 116, subsequent_indent="    ", break_on_hyphens=False
    )


def _markdown(docstring: str) -> str:
    """`Args:` becomes a list, and `Returns:` a paragraph. Indented equations are code blocks as they are."""
    paragraphs = []
    for paragraph in docstring.split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if title == "Args:":
            items = []
            for line in textwrap.dedent(body).splitlines():
                names, _, text = line.partition(": ")
                quoted = ", ".join(f"`{name}`" for name in names.split(", "))
                items.append(f"  {line.strip()}" if line.startswith(" ") else f"- {quoted}: {text}")
            paragraph = "\n".join(items)
        elif title == "Returns:":
            paragraph = f"**Returns:** {textwrap.dedent(body)}"
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def _section(name: str, x: Any) -> str:
    return f"### `{name}`\n\n```py\n{_signature(name, x)}\n```\n\n{_markdown(inspect.cleandoc(x.__doc__))}\n"


def page() -> str:
    sections = [_HEAD]
    for module in (seqmix, seqmix.nn, seqmix.hf, seqmix.distributed, seqmix.compat):
        sections.append(f"## `{module.__name__}`\n\n{_markdown(inspect.cleandoc(module.__doc__ or ''))}\n")
        sections += [_section(f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__]
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
