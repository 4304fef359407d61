"""The manual's pages, and the blocks of code on them."""

import dataclasses
import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SHELLS = ("bash", "sh", "shell", "console")
_BLOCK = re.compile(
    r"(?:^ *<!-- *(?P<mark>file|full|not run): *(?P<note>[^\n]*?) *-->\n+)?"
    r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^(?P=indent)```$",
    re.MULTILINE | re.DOTALL,
)


@dataclasses.dataclass(frozen=True)
class Block:
    language: str
    code: str
    line: int  # of the code's first line
    mark: str | None
    note: str | None  # a file's name, or a reason

    @property
    def is_example(self):
        return self.language in ("python", *SHELLS) and self.mark != "file"


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(
            at["language"],
            textwrap.dedent(at["code"]),
            text.count("\n", 0, at.start("code")) + 1,
            at["mark"],
            at["note"],
        )
        for at in _BLOCK.finditer(text)
    ]


def prose_of(page):
    return _BLOCK.sub("", page.read_text(encoding="utf-8"))
