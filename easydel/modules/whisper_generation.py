"""Transcribing: one window of 30 s, or with timestamps as many as the audio needs."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from easydel.generation.loop import GenerateOutput, Streamer, as_key, ending_on_error, generate
from easydel.generation.options import Options, resolve_options
from easydel.generation.prompt import check_outside_jit
from easydel.layers.cache import bucket
from easydel.layers.inputs import as_array, as_mask, as_token_ids
from easydel.modules.whisper_prompt import opening, required, split_settings
from easydel.modules.whisper_timestamps import Segment, TimestampRule, split_segments
from easydel.sharding.placement import to_host
from easydel.utils.dtypes import is_float
from easydel.utils.errors import UnsupportedError


@dataclasses.dataclass(frozen=True)
class Transcription(GenerateOutput):
    """With timestamps: `sequences` joins each row's segments, without the decoder's prompt."""

    segments: Sequence[Sequence[Segment]] = ()


def check_features(features: Any, config: Any) -> Any:
    shape = getattr(features, "shape", None)
    if (
        shape is None
        or len(shape) != 3
        or shape[1] != config.num_mel_bins
        or 0 in shape
        or not is_float(features.dtype)
    ):
        raise ValueError(
            f"input_features must be floats of the shape [batch, {config.num_mel_bins} mel bins, frames], as this "
            f"model's processor makes them from audio, not {shape}."
        )
    return features


class Listener:
    """A batch of audio, and the encoder's view of any window of it."""

    def __init__(self, model: Any, features: Any, attention_mask: Any) -> None:
        check_outside_jit(features)
        self.model, self.stacks, self.window = model, model.stacks(), model.config.window
        self.features = check_features(None if features is None else as_array(features, "input_features"), model.config)
        B, _, frames = self.features.shape
        self.is_long, self.lengths = frames > self.window, np.full(B, frames)
        if self.is_long and B > 1 and attention_mask is None:
            raise ValueError(
                "A batch of audio longer than 30 s needs attention_mask, to tell where each row ends. Call the "
                "processor with truncation=False, padding='longest' and return_attention_mask=True."
            )
        if self.is_long and attention_mask is not None:
            self.lengths = as_mask(attention_mask, (B, frames)).sum(axis=1)

    @functools.cached_property
    def first(self) -> jax.Array:
        """The memory of each row's first window, which serves both to detect its language and to transcribe it."""
        return self.hear(np.arange(len(self.lengths)), np.zeros_like(self.lengths))

    def hear(self, rows: np.ndarray, seek: np.ndarray) -> jax.Array:
        windows = np.zeros((len(rows), self.features.shape[1], self.window), np.float32)
        for window, row in zip(windows, rows, strict=True):
            part = self.features[row, :, seek[row] : min(seek[row] + self.window, self.lengths[row])]
            window[:, : part.shape[1]] = part
        return self.model.run_encoder(self.stacks.encoder, {"input_features": windows}).last_hidden_state

    def languages(self, settings: Mapping[str, Any]) -> np.ndarray:
        tokens = np.array(list(required(settings, "lang_to_id", "Detecting the language").values()))
        start = np.full((len(self.lengths), 1), settings.get("decoder_start_token_id", self.model.config.start_token))
        logits = self.model(encoder_outputs=self.first, decoder_input_ids=start).logits
        return tokens[to_host(logits)[:, 0, tokens].argmax(axis=1)]

    def write(self, memory: jax.Array, prompt: np.ndarray, options: Options, *args: Any, **kwargs: Any) -> Any:
        shared, mask = {"memory": memory}, np.ones_like(prompt)
        return generate(self.model, prompt, mask, options, *args, shared=shared, stack=self.stacks.decoder, **kwargs)


def transcribe(
    model: Any,
    features: Any,
    attention_mask: Any,
    generation_config: Any,
    prng_key: Any,
    streamer: Streamer | None,
    keywords: Mapping[str, Any],
) -> Any:
    with ending_on_error(streamer):
        listener = Listener(model, features, attention_mask)
        settings, generation_config, rest = split_settings(model, generation_config, keywords)
        if listener.is_long and keywords["return_timestamps"] is False:
            raise ValueError("Audio longer than 30 s is followed by its timestamps. Leave return_timestamps out.")
        timed = settings["return_timestamps"] = listener.is_long or settings.get("return_timestamps", False)
        if settings.get("return_segments") and not timed:
            raise ValueError("Segments are marked by timestamps. Pass return_timestamps=True as well.")
        options = _options(model, generation_config, rest)
        extras = streamer is not None or options.output_scores or options.output_logits
        if timed and (extras or options.num_return_sequences > 1):
            raise UnsupportedError(
                "Timestamps and long audio take no streamer, output_scores, output_logits or num_return_sequences: "
                "the end of each window is thrown away and written again."
            )
        prompt = _prompt(listener, settings, options)
        if options.max_new_tokens is None and options.max_length is not None:  # Whisper's doesn't count the prompt
            length = min(options.max_length + prompt.shape[1], model.config.learned_positions)
            options = dataclasses.replace(options, max_length=length)

    if timed:
        segments = _follow(listener, prompt, settings, options, prng_key)
        texts = [np.concatenate([prompt[0, :0], *(segment["tokens"] for segment in row)]) for row in segments]
        outputs = Transcription(_padded(texts, options), segments=segments)
        return outputs if options.return_dict_in_generate or settings.get("return_segments") else outputs.sequences
    outputs = listener.write(listener.first, prompt, options, prng_key, streamer)
    if options.return_dict_in_generate:
        return outputs
    return _padded([_until_stop(row[prompt.shape[1] :], options) for row in outputs.sequences], options)


def _options(model: Any, generation_config: Any, keywords: dict[str, Any]) -> Options:
    temperature = keywords.get("temperature")
    if isinstance(temperature, list | tuple):
        raise UnsupportedError("generate() does not fall back through several temperatures. Pass one.")
    implied = {"do_sample": True} if temperature else {}  # for Whisper, as in transformers, a temperature is enough
    return resolve_options(model.generation_config, generation_config, implied | keywords, has_encoder=True)


def _prompt(listener: Listener, settings: dict[str, Any], options: Options) -> np.ndarray:
    config, rows = listener.model.config, len(listener.lengths)
    if "decoder_input_ids" in settings:
        prompt = as_token_ids(settings["decoder_input_ids"], config.vocab_size, "decoder_input_ids")
        if len(prompt) != rows or settings.keys() & {"language", "task", "prompt_ids"}:
            raise ValueError(
                f"decoder_input_ids is the whole prompt: give {rows} row(s) of it, and no language, task or prompt_ids."
            )
        return prompt
    start = config.start_token if options.decoder_start_token_id is None else options.decoder_start_token_id
    prompt = opening(settings, start, rows, lambda: listener.languages(settings | {"decoder_start_token_id": start}))
    if "prompt_ids" not in settings:
        return prompt
    context = as_token_ids(
        as_array(settings["prompt_ids"], "prompt_ids").reshape(1, -1), config.vocab_size, "prompt_ids"
    )
    return np.hstack([context.repeat(rows, axis=0), prompt])


def _follow(
    listener: Listener, prompt: np.ndarray, settings: Mapping[str, Any], options: Options, prng_key: Any
) -> list[list[Segment]]:
    """Move a window through each row, each time to the end of the last whole segment."""
    zero = required(settings, "no_timestamps_token_id", "Giving timestamps") + 1
    latest_start = zero + settings.get("max_initial_timestamp_index", listener.model.config.vocab_size)
    rule = TimestampRule(*np.array([zero, (*options.eos_token_id, zero - 1)[0], latest_start], np.int32))
    lengths, seek, key = listener.lengths, np.zeros_like(listener.lengths), as_key(prng_key)
    segments: list[list[Segment]] = [[] for _ in lengths]
    rows, memory = np.arange(len(lengths)), listener.first
    while True:
        written = listener.write(memory, prompt[rows], options, key, rule=rule).sequences[:, prompt.shape[1] :]
        for row, tokens in dict(zip(rows, written, strict=True)).items():
            if frames := min(listener.window, lengths[row] - seek[row]):
                found, heard = split_segments(_until_stop(tokens, options), zero, int(seek[row]), int(frames))
                segments[row] += found
                seek[row] += heard
        unfinished = np.flatnonzero(seek < lengths)
        if not unfinished.size:
            return segments
        # Repeating rows up to a power of two keeps the batch to a few sizes, since each compiles again.
        rows = np.resize(unfinished, min(len(lengths), bucket(len(unfinished), smallest=1)))
        memory, key = listener.hear(rows, seek), np.asarray(jax.random.split(key)[0]) if options.do_sample else key


def _until_stop(tokens: np.ndarray, options: Options) -> np.ndarray:
    return tokens[~np.isin(tokens, options.eos_token_id).cumsum().astype(bool)]


def _padded(texts: Sequence[np.ndarray], options: Options) -> np.ndarray:
    longest = max(map(len, texts))
    return np.stack([np.pad(text, (0, longest - len(text)), constant_values=options.filler) for text in texts])
