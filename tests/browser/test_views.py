"""Each view in a real JupyterLab, and as a notebook converted with no kernel."""

import nbformat
import pytest
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from browser.lab import PATIENCE, Lab, recolor

pytestmark = pytest.mark.slow
expect.set_options(timeout=PATIENCE * 1000 / 3)

CELLS = {
    "sharding": """\
sizes = dict(vocab_size=128, hidden_size=64, intermediate_size=96, num_attention_heads=4, num_hidden_layers=2)
model = ed.AutoEasyDeLModelForCausalLM.from_config(dict(model_type="llama", **sizes))
ShardingExplorer(model)""",
    "mesh": 'MeshExplorer("smollm2-135m", "v5e-8")',
    "quantization": "QuantizationExplorer(model)",
    "lora": "LoraExplorer(model)",
    "training": """\
args = ed.TrainingArguments(max_steps=3, logging_steps=1, save_strategy="no", disable_tqdm=True)
trainer = ed.Trainer(model.apply_lora_to_layers(4), args, train_dataset=[{"input_ids": [1, 2, 3, 4]}] * 8)
TrainingMonitor(trainer)""",
    "train": "trainer.train()\nLoraExplorer(trainer.model)",
    "workbench": "Workbench(model, batch_size=8, seq_len=16)",
}


@pytest.fixture(scope="module")
def lab():
    with Lab.open(list(CELLS.values())) as lab:
        yield lab


@pytest.fixture(scope="module")
def views(lab):
    return {name: lab.run(index) for index, name in enumerate(CELLS)}


def control(view, label):
    return view.locator(f'.widget-inline-hbox:has(> label:text-is("{label}")):visible').locator(
        "input, select, textarea"
    )


def enter(view, label, text):
    control(view, label).fill(text)
    control(view, label).press("Tab")


def test_sharding(views):
    view = views["sharding"]
    expect(view).to_contain_text("devices: fsdp 8")
    enter(view, "Mesh (dp, fsdp, tp, sp)", "1, -1, 3, 1")
    expect(view.get_by_role("alert")).to_contain_text("multiple of 3")
    expect(view.locator("svg")).to_have_count(0)
    enter(view, "Mesh (dp, fsdp, tp, sp)", "1, 4, 2, 1")
    expect(view).to_contain_text("devices: fsdp 4 × tp 2")
    control(view, "Device").select_option(label="3")
    expect(view).to_contain_text("device 3 holds")


def test_mesh(views):
    enter(views["mesh"], "Mesh (dp, fsdp, tp, sp)", "2, 2, 1, 2")
    expect(views["mesh"].locator("pre")).to_contain_text("(2, 2, 1, 2)")


def test_quantization(views):
    expect(views["quantization"].locator("pre")).to_contain_text("nf4")
    control(views["quantization"], "Method").select_option(label="int8")
    expect(views["quantization"].locator("pre")).to_contain_text("8bit")


def test_lora(views):
    enter(views["lora"], "Layers (regex)", "q_proj")
    expect(views["lora"].locator(".edw-stats")).to_contain_text("4.1K")  # 2 layers of 16 * (64 + 64)
    enter(views["train"], "Parameters to keep", "50%")
    expect(views["train"].locator("pre")).to_contain_text("resize_lora")


def test_training(views):
    view = views["training"]
    expect(view).to_contain_text("3 of 3")
    expect(view).not_to_contain_text("log scale")
    control(view, "Loss axis").select_option(label="log")
    expect(view).to_contain_text("loss (log scale)")


def test_workbench(views):
    view = views["workbench"]
    view.locator(".lm-TabBar-tab", has_text="LoRA").click()
    enter(view, "Rank", "7")
    expect(view.locator("pre:visible")).to_contain_text("lora_rank=7")


def test_text_follows_the_theme(lab, views):
    def brightness():
        color = views["sharding"].locator("td").first.evaluate("cell => getComputedStyle(cell).color")
        return int(color.split("(")[1].split(",")[0])

    assert brightness() < 64
    recolor(lab.page, "dark")
    assert brightness() > 192


def test_the_saved_notebook_shows_its_numbers_without_a_kernel(lab, views):
    saved = lab.page.evaluate("jupyterapp.shell.currentWidget.content.model.toString()")
    notebook = nbformat.reads(saved, as_version=4)
    assert "widgets" not in notebook.metadata
    html, _ = HTMLExporter(template_name="basic", exclude_input=True).from_notebook_node(notebook)
    assert html.count('class="edw edw-view"') == len(CELLS) and "widget-view+json" not in html
    # A replicated norm of 64 floats five times, and an eighth of every other weight.
    weights = 2 * 128 * 64 + 2 * (4 * 64 * 64 + 3 * 64 * 96)
    assert f"<b>{(weights * 4 / 8 + 5 * 64 * 4) / 1024:.1f} KiB</b>" in html and "<b>3 of 3</b>" in html
