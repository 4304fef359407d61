import easydel as ed
from easydel.widgets import MeshExplorer

CONFIG = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 128}
CONFIG |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 256}


def test_a_plan_agrees_with_the_compiler():
    serving = ed.plan(CONFIG, "v5e-16", "inference", 8, 64, quantization_method="8bit").verify((1, 4, 2, 2))
    training = ed.plan(CONFIG, "v5e-4", "lora", 4, 16).verify((1, 2, 2, 1))
    assert serving.agrees and training.agrees
    assert {"fsdp", "tp"} <= set(training.collectives.axis)


def test_the_view_makes_a_job_fit():
    view = MeshExplorer("llama-3-8b", "colab", "full").set(workload="lora")
    assert not view.report.fits
    assert view.press("fix").report.fits and "8bit" in view.code
