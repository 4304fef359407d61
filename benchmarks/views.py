"""How quickly the sharding view redraws: `python benchmarks/views.py`. It fails if it is over a limit.

The model is Llama 3.1 405B's 126 layers on 256 devices. Times are of Python, from a control's change to the new HTML.
"""

import sys
import time

from timing import describe

from easydel.widgets import ShardingExplorer

CHANGE_SECONDS, OUTPUT_BYTES = 0.3, 1e6
CHANGES = [
    ("mesh", "1, 256, 1, 1"),
    ("mesh", "4, 8, 8, 1"),
    ("rules", "q_proj -> P('tp', 'fsdp')\nlayers/1./mlp -> P(('fsdp', 'tp'))\nnorm -> P()"),
    ("rules", "a_misspelt_rule -> P('tp')"),
    ("filter", "mlp"),
    ("tensor", "model/layers/100/mlp/up_proj/kernel"),
    ("device", 200),
    ("filter", ""),
]


def main() -> None:
    print(describe("ipywidgets"))
    view, slowest, largest = ShardingExplorer("llama-3.1-405b", (1, 64, 4, 1)), 0.0, 0
    print(f"ShardingExplorer at 126 layers and 256 devices (limit {CHANGE_SECONDS} s):")
    for name, value in CHANGES:
        start = time.process_time()  # a redraw is one thread, so this is its time on an idle machine
        view.controls[name].value = value
        seconds = time.process_time() - start
        if view.error is not None:
            sys.exit(view.error)
        slowest, largest = max(slowest, seconds), max(largest, len(view.html.encode()))
        print(f"  {name}: {seconds:.2f} s")
    print(f"largest output: {largest / 1e3:.0f} kB (limit {OUTPUT_BYTES / 1e3:.0f})")
    sys.exit(slowest > CHANGE_SECONDS or largest > OUTPUT_BYTES)


if __name__ == "__main__":
    main()
