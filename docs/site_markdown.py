"""What the site adds to the pages as a repository shows them: formulas, examples and the notebooks."""

import re
from typing import Any

from latex2mathml.converter import convert
from markdown import Extension
from markdown.preprocessors import Preprocessor


def formula(source: str, *_: Any, **__: Any) -> str:
    """A `math` block as MathML, which browsers draw without a script."""
    return f'<div style="overflow-x: auto; padding: 0.4em 0">{convert(source, display="block")}</div>'


class ForSite(Extension, Preprocessor):
    def extendMarkdown(self, md: Any) -> None:
        md.preprocessors.register(self, "for_site", 100)

    def run(self, lines: list[str]) -> list[str]:
        # The site holds only what is in docs/, so docs/notebooks has a symbolic link to each one cited.
        text = "\n".join(lines).replace("../notebooks/", "notebooks/")
        # Markdown would read the example that ends a docstring as a quotation.
        return re.sub(r"(?ms)^>>> .*", "```pycon\n\\g<0>\n```", text).split("\n")
