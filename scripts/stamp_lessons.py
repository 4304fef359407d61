"""Write the project's git URL into the lessons, whose set-up cells install from it.

For a repository on GitHub, the index also gets links that open each lesson on Colab, Kaggle and Binder.
"""

import argparse
import json
import re
from pathlib import Path
from urllib.parse import quote, urlsplit

LESSONS = Path(__file__).resolve().parents[1] / "notebooks"
_SETTING = re.compile(r'^repository = "[^"]*"')
_LINKS = re.compile(r"(<!-- links -->\n).*?(<!-- end of links -->)", re.DOTALL)


def check(url: str, ref: str) -> None:
    parts = urlsplit(url)
    if parts.username or parts.password:
        raise ValueError("This URL holds a user name or a token, which the lessons would publish. Leave it out.")
    whole = parts.scheme == "file" or (parts.scheme == "https" and parts.hostname)
    if not whole or not parts.path.strip("/") or not re.fullmatch(r"[\w.~%:/+-]+", url):
        raise ValueError(f"{url!r} is not a git URL that pip can clone. Give https://HOST/OWNER/NAME or file:///PATH.")
    if not re.fullmatch(r"\w[\w./+-]*", ref):
        raise ValueError(f"{ref!r} is not the name of a branch, tag or commit.")


def links(url: str, ref: str, names: list[str]) -> str:
    """The three hosts open notebooks from GitHub by a link. From anywhere else, a reader uploads the file."""
    found = re.fullmatch(r"https://github\.com/([^/]+/[^/]+?)(?:\.git)?", url)
    if not found:
        return ""
    lines = []
    for name in names:
        file = f"{found[1]}/blob/{ref}/notebooks/{name}"
        hosts = {
            "Colab": f"https://colab.research.google.com/github/{file}",
            "Kaggle": f"https://www.kaggle.com/kernels/welcome?src=https://github.com/{file}",
            "Binder": f"https://mybinder.org/v2/gh/{found[1]}/{quote(ref, safe='')}?labpath=notebooks%2F{name}",
        }
        lines.append(f"- `{name}`: " + ", ".join(f"[{host}]({link})" for host, link in hosts.items()) + "\n")
    return "".join(lines)


def stamp(url: str, ref: str = "main", folder: Path = LESSONS) -> list[Path]:
    """Nothing is written unless every lesson and the index can take it."""
    url = url.removeprefix("git+").rstrip("/")
    check(url, ref)
    texts = {}
    for path in sorted(folder.glob("[0-9][0-9]_*.ipynb")):
        lesson = json.loads(path.read_text(encoding="utf-8"))
        cells = [cell for cell in lesson["cells"] if "parameters" in cell["metadata"].get("tags", ())]
        if not any(_SETTING.match(line) for cell in cells for line in cell["source"]):
            raise ValueError(f"{path.name} has no `repository` in its parameters cell.")
        for cell in cells:
            cell["source"] = [_SETTING.sub(f'repository = "{url}@{ref}"', line) for line in cell["source"]]
        texts[path] = json.dumps(lesson, indent=1, ensure_ascii=False) + "\n"
    index, listed = folder / "README.md", links(url, ref, [path.name for path in texts])
    texts[index] = _LINKS.sub(lambda found: found[1] + listed + found[2], index.read_text(encoding="utf-8"))
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
    return list(texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="https://HOST/OWNER/NAME")
    parser.add_argument("--ref", default="main", help="the branch, tag or commit to install (main)")
    args = parser.parse_args()
    try:
        print(*stamp(args.url, args.ref), sep="\n")
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
