"""Whisper's `generate` against transformers': languages, tasks, timestamps and long audio."""

import dataclasses
import io
import re
import shutil
import subprocess
import wave

import jax
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import easydel as ed
from contract.encoder_decoders import CASES, WHISPER
from easydel.modules.whisper_timestamps import TimestampRule
from tiny import as_torch, assert_close, on_mesh

END, ZERO, VOCAB = 200, 209, 230
SPECIAL = {"eos_token_id": END, "pad_token_id": END, "bos_token_id": END, "decoder_start_token_id": 201}
GENERATION = SPECIAL | {
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": 202, "<|fr|>": 203, "<|de|>": 204},
    "task_to_id": {"translate": 205, "transcribe": 206},
    "no_timestamps_token_id": ZERO - 1,
    "max_initial_timestamp_index": 3,
    "forced_decoder_ids": [[1, None], [2, 206]],
    "suppress_tokens": list(range(201, ZERO - 1)),
    "begin_suppress_tokens": [END],
    "max_length": 10,
}
LONG = np.random.default_rng(0).standard_normal((2, 128, 150), np.float32)
SHORT, MASK = LONG[:, :, :40], (np.arange(150) < np.array([[150], [87]])).astype(int)


def load(name):
    return ed.AutoEasyDeLModelForSpeechSeq2Seq.from_pretrained(name, verbose=False)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    case, folder = next(case for case in CASES if case.model_type == "whisper"), tmp_path_factory.mktemp("whisper")
    reference = dataclasses.replace(case, config=WHISPER | SPECIAL | {"vocab_size": VOCAB}).reference()
    reference.generation_config = transformers.GenerationConfig(**GENERATION)
    reference.save_pretrained(folder)
    return load(folder), reference


def assert_same_segments(model, reference, **options):
    ours = model.generate(**options)
    theirs = reference.generate(**as_torch(options), return_segments=True)
    np.testing.assert_array_equal(ours.sequences, theirs["sequences"])
    for row, expected in zip(ours.segments, theirs["segments"], strict=True):
        for segment, wanted in zip(row, expected, strict=True):
            assert (segment["start"], segment["end"]) == pytest.approx((wanted["start"].item(), wanted["end"].item()))
            np.testing.assert_array_equal(segment["tokens"], wanted["tokens"])
    return ours


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"language": "French"},
        {"language": ["de", "<|en|>"], "task": "translate"},
        pytest.param({"task": "translate"}, marks=pytest.mark.full),
        pytest.param({"prompt_ids": np.array([207, 5, 6])}, marks=pytest.mark.full),
        {"decoder_input_ids": np.array([[201, 203, 206, 208]] * 2)},
        pytest.param({"num_beams": 3}, marks=pytest.mark.full),
    ],
    ids="-".join,
)
def test_one_window_equals_transformers_in_both_layouts(pair, options):
    model, reference = pair
    options = options | {"input_features": SHORT, "suppress_tokens": [*range(30, END), *range(END + 1, VOCAB)]}
    expected = reference.generate(**as_torch(options), return_dict_in_generate=True).sequences
    np.testing.assert_array_equal(model.generate(**options).sequences, expected)
    bare = model.generate(**options, return_dict_in_generate=False)
    np.testing.assert_array_equal(bare, reference.generate(**as_torch(options)))


def test_the_detected_language_equals_transformers(pair):
    model, reference = pair
    np.testing.assert_array_equal(model.detect_language(LONG), reference.detect_language(torch.tensor(SHORT)))


@pytest.mark.parametrize(
    "options",
    [
        {"input_features": SHORT, "return_timestamps": True},
        {"input_features": LONG, "attention_mask": MASK},
        pytest.param(
            {"input_features": LONG[1:], "language": "fr", "repetition_penalty": 2.0, "max_new_tokens": 7},
            marks=pytest.mark.full,
        ),
        pytest.param({"input_features": LONG, "attention_mask": MASK, "num_beams": 2}, marks=pytest.mark.full),
    ],
    ids="-".join,
)
def test_timestamps_and_long_audio_equal_transformers(pair, options):
    assert_same_segments(*pair, **{"max_new_tokens": 12} | options)


@pytest.mark.full
def test_long_audio_on_a_mesh(pair):
    model, reference = pair
    options = {"input_features": LONG, "attention_mask": MASK, "max_new_tokens": 12}
    assert_same_segments(on_mesh(model, (1, 2, 2, 2)), reference, **options)


APPLY = jax.jit(TimestampRule.__call__)


@given(st.lists(st.sampled_from([5, 9, ZERO, ZERO + 4, ZERO + 9]), max_size=6), st.integers(0, 9))
def test_the_timestamp_rule_equals_transformers(written, seed):
    rising = iter(sorted(token for token in written if token >= ZERO))  # the rule never lets time run back
    written = [next(rising) if token >= ZERO else token for token in written]
    scores, tokens = 3 * np.random.default_rng(seed).standard_normal((1, VOCAB), np.float32), [ZERO + 12, 201, *written]
    theirs = transformers.WhisperTimeStampLogitsProcessor(transformers.GenerationConfig(**GENERATION), 2)
    text = np.array([tokens + [-1] * (10 - len(tokens))])
    ours = APPLY(TimestampRule(ZERO, END, ZERO + 3), scores, len(written), text, len(tokens))
    np.testing.assert_array_equal(ours, theirs(torch.tensor([tokens]), torch.tensor(scores)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "frensh"}, "Did you mean 'french'"),
        ({"language": ["en"]}, "1 entries for 2 row"),
        ({"task": "summarize"}, "task must be"),
        ({"language": "en", "generation_config": {"is_multilingual": False}}, "only English"),
        ({"input_features": LONG}, "needs attention_mask"),
        ({"input_features": LONG[:1], "return_timestamps": False}, "Leave return_timestamps out"),
        ({"input_features": SHORT[:, :80]}, "128 mel bins"),
        ({"input_features": np.zeros(16000, np.float32)}, "processor makes them"),
        ({"return_timestamps": "word"}, "not words"),
        ({"return_timestamps": True, "output_scores": True}, "take no streamer, output_scores"),
        ({"no_speech_threshold": 0.6}, "does not support no_speech_threshold"),
        ({"temperature": (0.0, 0.2)}, "several temperatures"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(pair, options, message):
    with pytest.raises(ValueError, match=message):
        pair[0].generate(**{"input_features": SHORT} | options)


def speak(text, voice="en-us"):
    """Speech at 16 kHz."""
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", "--stdin"]
    with wave.open(io.BytesIO(subprocess.check_output(command, input=text.encode()))) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        return np.interp(np.arange(0, len(samples), file.getframerate() / 16000), np.arange(len(samples)), samples)


STORY = """The weather is very good today. We will go to the market in the morning and buy some bread.
After lunch the children want to play in the garden. My brother is reading a book about the history of the world.
The train to the city leaves at seven, so we must not be late. There are many people waiting at the station.
Tomorrow we will visit our friends in the country. They have a small house near the river.
In the evening we will sit by the fire and tell stories. Thank you very much for listening."""


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="The speech comes from espeak-ng, which is not installed.")
def test_real_whisper_transcribes_speech():
    name, settings = "openai/whisper-tiny", {"sampling_rate": 16000, "return_tensors": "np"}
    model, reference = load(name), transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    processor = transformers.AutoProcessor.from_pretrained(name)
    clips = [speak("The weather is very good today."), speak("Guten Morgen, wie geht es Ihnen heute?", "de")]
    batch = dict(processor(clips, **settings))
    for options in ({"language": ["en", "de"], "task": "translate"}, {}):
        options |= batch | {"max_new_tokens": 24, "return_dict_in_generate": True}
        sequences = model.generate(**options).sequences
        np.testing.assert_array_equal(sequences, reference.generate(**as_torch(options)).sequences)
    # The tiny model takes espeak's German for Danish, in transformers too.
    assert [name == "<|en|>" for name in processor.batch_decode(sequences[:, 1:2])] == [True, False]
    batch["decoder_input_ids"] = sequences
    with torch.no_grad():
        expected = reference(**as_torch(batch)).logits
    assert_close(model(**batch).logits, expected, atol=1e-4 * expected.abs().max().item())

    long = processor(
        [speak(STORY), clips[0]], truncation=False, padding="longest", return_attention_mask=True, **settings
    )
    outputs = assert_same_segments(model, reference, **long, language="en", return_timestamps=True)
    assert outputs.segments[0][-1]["end"] > 30
    text = processor.decode(outputs.sequences[0], skip_special_tokens=True)
    print(text)
    said, heard = (set(re.findall(r"\w+", each.lower())) for each in (STORY, text))
    assert len(said & heard) > len(said) / 2  # it mishears some of a synthetic voice
