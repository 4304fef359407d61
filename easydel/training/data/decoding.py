"""A file's bytes as text, whichever program saved it."""

import codecs
import gzip
import re
import zlib
from pathlib import Path

from easydel.training.data.rows import DataError
from easydel.utils.errors import warn

_MARKS = (  # UTF-32's mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_text(path: Path) -> str:
    """The text with `\\n` for every line end, and no byte-order marks."""
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"{path} is a damaged gzip file: {error}.") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError(f"{path} is a workbook or a zip archive, not text. Save it as 'CSV UTF-8', or unpack it.")
    text = _unix_lines(_decode(data, path)).rstrip("\x1a\0")
    if "\0" in text:
        raise DataError(f"{path}, line {line_at(text, text.index(chr(0)))}: a NUL byte. Is this a text file?")
    if text.startswith("version https://git-lfs"):
        raise DataError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return re.sub("(?m)^\ufeff+", "", text)  # files joined with `cat` keep a mark each


def without_fence(text: str) -> str:
    """Blank the Markdown fence that comes along when data is copied from a chat. Lines keep their numbers."""
    fenced = re.fullmatch(r"(\s*)```\w* *(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _unix_lines(text: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", text)  # Python's csv on Windows writes \r\r\n unless told not to


def _decode(data: bytes, path: Path) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    head = data[:4096]
    if encoding is None and head.count(0) > len(head) // 4:
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        first = error.start
        before = _unix_lines(data[:first].decode(encoding or "utf-8", "replace"))
        where = f"{path}, line {line_at(before, len(before))}"
    # A file with some valid UTF-8 in it is damaged or mixed, and whole words of high bytes are another alphabet.
    western = data.decode("cp1252", "replace")
    if encoding or not data.decode("utf-8", "ignore").isascii() or re.search("\ufffd|[À-ÿ]{4}", western):
        raise DataError(f"{where}: this isn't valid {(encoding or 'utf-8').upper()}. Save the file as UTF-8.")
    word = re.findall(r"\w{0,20}[^\0-\x7f]\w{0,20}", western[max(first - 20, 0) : first + 21])[0]
    warn(f"{where}: not UTF-8, so it is read as Windows-1252, giving {word!r}. If that's wrong, save it as UTF-8.")
    return western
