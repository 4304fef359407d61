"""Where does each tensor go, and why? A view of `easydel.explain_sharding`."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import ipywidgets
import jax
from jax.sharding import NamedSharding

from easydel.analysis.sharding_report import ShardingReport, explain_sharding, inspect_sharding
from easydel.analysis.subject import as_model
from easydel.analysis.tiles import Tiling
from easydel.infra.base_module import EasyDeLBaseModule
from easydel.sharding.layout import FOLLOWS_KERNEL
from easydel.sharding.resolver import DEFAULT_RULE
from easydel.sharding.rules import format_spec
from easydel.utils import tree
from easydel.utils.text import format_bytes, format_shape
from easydel_widgets import charts, markup, sharding_text, tile_drawing
from easydel_widgets.base import Choices, View
from easydel_widgets.markup import Html, mono, muted, tag
from easydel_widgets.snippets import IMPORT_P, Source, call, literal
from easydel_widgets.theme import BLUE, ORANGE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_ROWS, MOST_WARNINGS = 200, 5
_EVERY_DEVICE = -1
_NO_RULE = {DEFAULT_RULE, FOLLOWS_KERNEL}
_COLORS = {"an even share": BLUE, "replicated": ORANGE}


class ShardingExplorer(View):
    """Takes `explain_sharding`'s arguments, or any array or pytree. It reads no values and moves nothing.

    Controls: `mesh` and `rules` (text, for a model), `filter` (a regex), `tensor` (a path) and `device` (an id).
    """

    title = "Sharding"
    question = "Where does each tensor go, and why?"

    def __init__(
        self, model: Any, sharding_axis_dims: Sequence[int] | None = None, partition_rules: Any = None
    ) -> None:
        super().__init__()
        self.model = self._subject = as_model(model) if _names_a_model(model) else model
        self._plans = isinstance(self.model, EasyDeLBaseModule)
        self._changes: dict[str, Any] = {}
        if self._plans:
            config = self.model.config
            dims = config.sharding_axis_dims if sharding_axis_dims is None else sharding_axis_dims
            rules = sharding_text.spell_rules(config.partition_rules if partition_rules is None else partition_rules)
            axes = ", ".join(config.sharding_axis_names)
            self.add("mesh", ipywidgets.Text(sharding_text.spell_mesh(dims)), f"Mesh ({axes})", 160).add_class(
                "edw-code"
            )
            editor = ipywidgets.Textarea(rules, placeholder=sharding_text.EXAMPLE, rows=min(rules.count("\n") + 2, 8))
            self.add("rules", editor, "Rules, one a line: the first match wins", 520).add_class("edw-code")
        elif sharding_axis_dims is not None or partition_rules is not None:
            raise ValueError("A mesh and rules apply to a model. Arrays are shown as they lie.")
        else:
            inspect_sharding(model)  # refuses what holds no array
        self.add("filter", ipywidgets.Text(placeholder="mlp|embed"), "Filter", 180, analyse=False).add_class("edw-code")
        self.panel("table")
        self.add("tensor", ipywidgets.Dropdown(), "Tensor", 440, analyse=False)
        self.add("device", ipywidgets.Dropdown(), "Device", 90, analyse=False)
        self.panel("tiles")
        self.start()

    def analyse(self) -> ShardingReport:
        if not self._plans:
            return inspect_sharding(self.model)
        dims, rules = sharding_text.read_mesh(self["mesh"]), sharding_text.read_rules(self["rules"])
        return explain_sharding(self._subject, dims, rules)

    def select(self, report: ShardingReport) -> None:
        self._rows = report.folded(self["filter"])
        if self._rows.empty:
            raise ValueError(f"No tensor's path matches the filter {self['filter']!r}.")
        kept = {path for paths in self._rows.paths for path in paths}
        first = self["tensor"] not in kept
        self.offer("tensor", [(path, path) for path in report.values if path in kept])
        if first:
            self.controls["tensor"].value = self._rows.nlargest(1, "bytes_per_device").paths.iloc[0][0]
        self.offer("device", [("all", _EVERY_DEVICE), *((str(device), device) for device in report.devices)])

    def draw(self, report: ShardingReport) -> Mapping[str, Html]:
        return {"table": markup.join(self._summary(report), self._table(report)), "tiles": self._tiles(report)}

    def _summary(self, report: ShardingReport) -> Html:
        axes = " × ".join(f"{name} {size}" for name, size in report.mesh.items() if size > 1)
        figures = markup.stats(
            (format_bytes(report.bytes_per_device), "a device (exact)" if report.planned else "a device, at most"),
            (format_bytes(report.replicated_bytes), "of that replicated"),
            (format_bytes(report.total_bytes), f"in {len(report.table):,} tensors"),
            (len(report.devices), f"devices: {axes}" if axes else "device" + "s" * (len(report.devices) != 1)),
        )
        first, rest = report.warnings[:MOST_WARNINGS], report.warnings[MOST_WARNINGS:]
        folded = markup.details(f"{len(rest)} more", _warnings(rest[:MOST_ROWS])) if rest else None
        return markup.join(figures, self._verdict(report), _warnings(first) if first else None, folded)

    def _verdict(self, report: ShardingReport) -> Html | None:
        placed = report.as_planned
        if not placed:
            return None
        if report.device_ids is None:
            return markup.notice("This mesh does not fit the devices here: the plan is for others.", tone="info")
        if all(placed.values()):
            return markup.notice("Every tensor is where this plan puts it.", tone="good")
        moving = sum(not same for same in placed.values())
        return markup.notice(
            f"{moving:,} of {len(placed):,} tensors are not where this plan puts them. The code moves them.",
            tone="info",
        )

    def _table(self, report: ShardingReport) -> Html:
        rows: list[Any] = list(self._rows.head(MOST_ROWS).itertuples())
        largest, device = self._rows.bytes_per_device.max(), self["device"]
        part = "shard" if device == _EVERY_DEVICE else f"device {device} holds"
        stacks = {row.name.partition("/*/")[0] for row in rows if "/*/" in row.name}
        cells: dict[str, list[object]] = {
            "tensor": [_name(row, stacks) for row in rows],
            "shape": [format_shape(row.shape) for row in rows],
            "spec": [mono(format_spec(row.spec)) for row in rows],
            "rule": [muted(row.rule) if row.rule in _NO_RULE else mono(row.rule) for row in rows],
            part: [self._part(report, row) for row in rows],
            "a device": [format_bytes(row.bytes_per_device) for row in rows],
            "replicated": [
                format_bytes(row.replicated_bytes) if row.replicated_bytes else muted("none") for row in rows
            ],
            "": [_bar(row, largest) for row in rows],
        }
        if not report.planned or set(self._rows.rule) <= _NO_RULE:
            del cells["rule"]
        picked = [index for index, row in enumerate(rows) if self["tensor"] in row.paths]
        lines = zip(*cells.values(), strict=True)
        table = markup.table(
            list(cells),
            lines,
            right=("a device", "replicated"),
            wrap=("spec", "rule", f"device {device} holds"),
            picked=picked,
            height=620 if len(rows) > 30 else None,
        )
        caption = "Layers that are alike share a row, and their bytes are summed."
        if len(self._rows) > MOST_ROWS:
            caption += f" These are the first {MOST_ROWS} of {len(self._rows):,} rows: filter to see others."
        return markup.section("Tensors", caption, table, charts.legend(_COLORS))

    def _part(self, report: ShardingReport, row: Any) -> object:
        if self["device"] == _EVERY_DEVICE:
            return format_shape(row.shard_shape)
        tiling = report.tiles(row.paths[0]) or report.actual_tiles(row.paths[0])
        box = tiling.boxes.get(self["device"]) if tiling else None
        return muted("nothing") if tiling is None or box is None else mono(tiling.index(box))

    def _tilings(self, report: ShardingReport) -> dict[str, Tiling]:
        both = {"Planned": report.tiles(self["tensor"]), "Actual": report.actual_tiles(self["tensor"])}
        return {name: tiling for name, tiling in both.items() if tiling is not None}

    def _tiles(self, report: ShardingReport) -> Html:
        row = report.table[report.table.path == self["tensor"]].iloc[0]
        device = None if self["device"] == _EVERY_DEVICE else self["device"]
        tilings = self._tilings(report)
        pictures = [markup.section(name, _caption(t), tile_drawing.draw(t, device)) for name, t in tilings.items()]
        facts = f"{format_shape(row['shape'])} in {row['dtype']}, {format_bytes(row.bytes_per_device)} a device."
        if stored := {tiling.shape for tiling in tilings.values()} - {row["shape"]}:
            facts += f" The tiles are those of its packed codes, {format_shape(stored.pop())}."
        why = markup.notice(f"{row.note[0].upper()}{row.note[1:]}.") if row.note else None
        return markup.join(tag("p", mono(row.path), " ", muted(facts)), why, markup.columns(*pictures))

    def plot(self, report: ShardingReport, figure: "Figure") -> None:
        from easydel_widgets.figures import plain

        tilings = self._tilings(report)
        rows = self._rows.nlargest(12, "bytes_per_device")
        figure.set_size_inches(10, 4.2 + 0.25 * len(rows))
        grid = figure.add_gridspec(2, height_ratios=(1 + 0.25 * len(rows), 3.2))
        above, below = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
        bars, (even, copied) = above.subplots(), _shares(rows)
        bars.barh(range(len(rows)), even / 2**20, color=BLUE, label="an even share")
        bars.barh(range(len(rows)), copied / 2**20, left=even / 2**20, color=ORANGE, label="replicated")
        bars.set_yticks(range(len(rows)), [plain(name) for name in rows.name], fontsize=8)
        bars.set(xlabel="MiB a device", title=f"{format_bytes(report.bytes_per_device)} a device")
        bars.set_xlim(left=0)
        bars.invert_yaxis()
        bars.legend(frameon=False)
        below.suptitle(plain(self["tensor"]), fontsize=10)
        for index, (name, tiling) in enumerate(tilings.items()):
            tile_drawing.plot(tiling, below.add_subplot(1, len(tilings), index + 1, title=name))

    def script(self, report: ShardingReport) -> str:
        if not self._plans:
            return _placing(tree.sharding_of(report.values[self["tensor"]]))
        config, settings = self.model.config, dict(self.choices)
        if self.model.given_mesh is not None and settings["sharding_axis_dims"] == config.sharding_axis_dims:
            del settings["sharding_axis_dims"]  # naming it again would forget the order of its devices
        if not settings["partition_rules"] and not config.partition_rules:
            del settings["partition_rules"]
        lines = [IMPORT_P, ""] if settings.get("partition_rules") else []
        lines += [call(f"model = model.{method}", **options) for method, options in self._changes.items()]
        return "\n".join([*lines, call("model = model.with_config", **settings) + ".shard_model()"])

    @property
    def choices(self) -> Choices:
        if not self._plans:
            return {}
        rules = list(sharding_text.read_rules(self["rules"]))
        return {"sharding_axis_dims": tuple(self.report.mesh.values()), "partition_rules": rules}

    def adopt(self, choices: Choices) -> None:
        dtype = choices.get("dtype", self.model.param_dtype.name)
        changes = {
            "to_dtype": {"dtype": dtype} if dtype != self.model.param_dtype.name else None,
            "quantize": choices.get("quantization"),
            "apply_lora_to_layers": choices.get("lora"),
        }
        wanted = {method: options for method, options in changes.items() if options}
        if wanted != self._changes:
            subject = self.model
            if wanted:  # on shapes alone, which costs no memory
                subject = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), subject)
            for method, options in wanted.items():
                subject = getattr(subject, method)(**options)
            self._subject, self._changes, self._stale = subject, wanted, True
        values = {}
        if "sharding_axis_dims" in choices:
            values["mesh"] = sharding_text.spell_mesh(choices["sharding_axis_dims"])
        if "partition_rules" in choices:
            values["rules"] = sharding_text.spell_rules(choices["partition_rules"])
        self.set(**values)


def _names_a_model(subject: Any) -> bool:
    if isinstance(subject, Mapping):
        return isinstance(subject.get("model_type"), str)
    return isinstance(subject, str | os.PathLike) or hasattr(subject, "model_type")


def _shares(row: Any) -> tuple[Any, Any]:
    return row.bytes_per_device - row.replicated_bytes, row.replicated_bytes


def _warnings(sentences: list[str]) -> Html:
    return markup.notice(*(markup.join(markup.BREAK if index else None, text) for index, text in enumerate(sentences)))


def _name(row: Any, stacks: set[str]) -> Html:
    """Where a model has one stack of layers, its long prefix says nothing."""
    _, star, rest = row.name.partition("/*/")
    count = muted(f" ×{len(row.paths)}") if len(row.paths) > 1 else None
    return markup.join(tag("code", f"…/*/{rest}" if star and len(stacks) == 1 else row.name, title=row.name), count)


def _bar(row: Any, largest: int) -> Html:
    bar = charts.bar(zip(_shares(row), _COLORS.values(), strict=True), largest, width=64)
    return tag("div", bar, style="min-width:40px")


def _caption(tiling: Tiling) -> str:
    devices = next(iter(tiling.tiles.values()))
    if len(tiling.tiles) == 1:
        return f"Whole on device {devices[0]}." if len(devices) == 1 else f"Whole on each of {len(devices)} devices."
    copies = "one device" if len(devices) == 1 else f"{len(devices)} devices"
    return f"{len(tiling.tiles)} tiles, each on {copies}. The numbers are device ids."


def _placing(sharding: Any) -> str:
    """Code that lays `array` out as the picked one is."""
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, jax.sharding.Mesh):
        return ""
    mesh = sharding.mesh
    devices = Source(f"np.vectorize(devices.get)({literal(mesh.device_ids.tolist(), '    ')})")
    lines = ["import jax", "import numpy as np", IMPORT_P, ""]
    lines.append(f"devices = {{device.id: device for device in jax.devices({literal(mesh.devices.flat[0].platform)})}}")
    lines.append(call("mesh = jax.sharding.Mesh", devices, mesh.axis_names))
    return "\n".join([*lines, f"array = jax.device_put(array, jax.NamedSharding(mesh, {literal(sharding.spec)}))"])
