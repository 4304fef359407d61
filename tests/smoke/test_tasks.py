"""A classifier and an image model, on whichever JAX and Flax are installed."""

import numpy as np

import easydel as ed

SIZE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def test_a_classifier_learns_its_rows():
    config = ed.BertConfig(**SIZE, vocab_size=16, initializer_range=0.3, hidden_dropout_prob=0.0)
    model = ed.AutoEasyDeLModelForSequenceClassification.from_config(config)
    rows = {"input_ids": [[1, 5], [1, 6], [1, 7]], "label": [0, 1, 0]}
    args = ed.TrainingArguments(max_steps=40, learning_rate=0.03, disable_tqdm=True)
    trainer = ed.Trainer(model, args, train_dataset=rows)
    trainer.train()
    assert trainer.model(rows["input_ids"]).logits.argmax(axis=1).tolist() == rows["label"]


def test_an_image_changes_only_what_follows_it_and_survives_saving(tmp_path):
    vision = {**SIZE, "image_size": 4, "patch_size": 2}
    config = ed.Idefics3Config(text_config={**SIZE, "vocab_size": 16}, vision_config=vision, image_token_id=15)
    model = ed.AutoEasyDeLModelForImageTextToText.from_config(config)
    images = np.random.default_rng(0).normal(size=(2, 1, 3, 4, 4))
    logits = np.asarray(model([[3, 15, 4]] * 2, pixel_values=images).logits)
    assert (np.abs(logits[0] - logits[1]).max(axis=1) > 1e-6).tolist() == [False, True, True]
    model.save_pretrained(tmp_path)
    loaded = ed.AutoEasyDeLModelForImageTextToText.from_pretrained(tmp_path, verbose=False)
    np.testing.assert_array_equal(loaded([[3, 15, 4]] * 2, pixel_values=images).logits, logits)
