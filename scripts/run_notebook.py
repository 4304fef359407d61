"""Run a notebook through papermill, print what its cells tagged `result` printed, and save an HTML copy."""

import argparse
import os
import sys
from pathlib import Path

import nbconvert
import nbformat
import papermill


def run(notebook: Path, out: Path, parameters: dict[str, object] | None = None) -> nbformat.NotebookNode:
    """Execute in `out`, with this interpreter. The result keeps each view's static form, and no widget state."""
    out.mkdir(parents=True, exist_ok=True)
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    executed = papermill.execute_notebook(
        notebook.resolve(), out.resolve() / notebook.name, parameters, cwd=out, store_widget_state=False
    )
    executed.metadata.pop("widgets", None)
    executed.metadata.pop("papermill", None)
    for cell in executed.cells:
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
        if "outputs" in cell:
            cell.outputs = [output for output in cell.outputs if _keep_static(output)]
    return nbformat.from_dict(executed)


def _keep_static(output: nbformat.NotebookNode) -> bool:
    """Strip the live widget from an output, and say whether anything worth reading is left."""
    data = output.get("data", {})
    was_widget = data.pop("application/vnd.jupyter.widget-view+json", None) is not None
    return output.get("name") != "stderr" and not (was_widget and set(data) <= {"text/plain"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", type=Path)
    parser.add_argument("--out", type=Path, default=Path("build"), help="where the run and its HTML copy go")
    parser.add_argument("--refresh", action="store_true", help="also store the new outputs in the notebook itself")
    args = parser.parse_args()

    executed = run(args.notebook, args.out)
    page = args.out.resolve() / f"{args.notebook.stem}.html"
    page.write_text(nbconvert.HTMLExporter().from_notebook_node(executed)[0], encoding="utf-8")
    if args.refresh:
        nbformat.write(executed, args.notebook)
    for cell in executed.cells:
        if "result" in cell.metadata.get("tags", ()):
            print("\n" + "".join(output.get("text", "") for output in cell.outputs))
    print(f"The executed notebook: {page}")


if __name__ == "__main__":
    main()
