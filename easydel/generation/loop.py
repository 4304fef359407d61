"""The decoding loop. It runs on the host, over compiled pieces, so that it can stream, stop and be interrupted."""

import dataclasses
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from easydel.generation.options import Options
from easydel.generation.sampling import Sampler
from easydel.layers.cache import bucket, cache_capacity
from easydel.layers.inputs import as_mask, as_token_ids
from easydel.layers.pieces import piece
from easydel.layers.stack import Stack, Stacked
from easydel.sharding.activations import ActivationSharding
from easydel.utils.tree import is_concrete


class LanguageModel(Stacked, Protocol):
    @property
    def activation_sharding(self) -> ActivationSharding: ...

    def logits(self, hidden: jax.Array) -> jax.Array:
        """From the last block's output to a score for each token."""


class Streamer(Protocol):
    """transformers' streamers: `put` gets the prompt, then each new token."""

    def put(self, value: Any) -> None: ...

    def end(self) -> None: ...


@dataclasses.dataclass(frozen=True)
class GenerateOutput:
    """`sequences` is the prompt as it was given and then the new tokens, in NumPy, as tokenizers want them."""

    sequences: np.ndarray
    scores: tuple[jax.Array, ...] | None = None
    logits: tuple[jax.Array, ...] | None = None


class _Progress(NamedTuple):
    """The text so far, in arrays as long as the cache."""

    tokens: Any  # [B, S]
    mask: Any  # [B, S]
    length: Any
    step: Any
    done: Any  # [B]
    key: Any


class _Step(NamedTuple):
    tokens: jax.Array  # [B]
    finished: jax.Array
    broken: jax.Array
    scores: jax.Array
    logits: jax.Array


def generate(
    model: LanguageModel,
    input_ids: Any,
    attention_mask: Any,
    options: Options,
    prng_key: Any = None,
    streamer: Streamer | None = None,
) -> GenerateOutput:
    try:
        prompt, mask = _read_prompt(input_ids, attention_mask, options, model.config.vocab_size)
        count = _count_new_tokens(options, mask, model.config.learned_positions)
        if streamer is not None:
            streamer.put(prompt)
        columns, scores, logits = [prompt], [], []
        for step in _one_ahead(_decode(model, prompt, mask, count, options, _as_key(prng_key))):
            if step.broken:
                raise FloatingPointError(
                    f"No token can be chosen at position {len(columns)}: the logits are not finite, or every token is "
                    "suppressed. float16 overflows easily; try dtype='bfloat16' or 'float32'."
                )
            tokens = np.asarray(step.tokens)
            columns.append(tokens[:, None])
            scores += [step.scores] if options.output_scores else []
            logits += [step.logits] if options.output_logits else []
            if streamer is not None:
                streamer.put(tokens)
            if step.finished:
                break
    finally:
        if streamer is not None:
            streamer.end()  # after an error too, or a thread that reads the stream would wait for ever
    return GenerateOutput(np.concatenate(columns, axis=1), tuple(scores) or None, tuple(logits) or None)


def _read_prompt(input_ids: Any, attention_mask: Any, options: Options, vocab_size: int) -> tuple[Any, Any]:
    if input_ids is None and options.bos_token_id is not None:
        input_ids = [[options.bos_token_id]]
    if not is_concrete(input_ids):
        raise TypeError("generate() is a host loop that compiles its own steps. Call it outside jax.jit.")
    prompt = as_token_ids(input_ids, vocab_size)
    if attention_mask is None:
        # As in transformers, padding can be told from text only where it isn't also a stop token.
        pad = None if options.pad_token_id in (*options.eos_token_id, options.bos_token_id) else options.pad_token_id
        attention_mask = prompt != pad
    mask = as_mask(attention_mask, prompt.shape)
    if not mask.any(axis=1).all():
        raise ValueError(f"Row {mask.any(axis=1).argmin()} of the prompt is all padding. Each needs at least a token.")
    return np.repeat(prompt, options.num_return_sequences, 0), np.repeat(mask, options.num_return_sequences, 0)


def _count_new_tokens(options: Options, mask: np.ndarray, positions: int | None) -> int:
    longest = int(mask.sum(axis=1).max())
    count = options.new_tokens(mask.shape[1], None if positions is None else positions - longest)
    if positions is not None and longest + count > positions:
        raise ValueError(
            f"A prompt of {longest} tokens and {count} new ones need {longest + count} positions, but this model has "
            f"learned only {positions}. Shorten the prompt or lower max_new_tokens."
        )
    return count


def _as_key(key: Any) -> np.ndarray:
    """A key's raw words, on the host, whether it came as a seed, a typed key or an old-style one."""
    if key is None or isinstance(key, numbers.Integral):
        return np.array(divmod(int(key or 0) % 2**64, 2**32), np.uint32)  # what jax.random.key does, with no compile
    return np.asarray(jax.random.key_data(key))


def _decode(
    model: LanguageModel, prompt: np.ndarray, mask: np.ndarray, count: int, options: Options, key: np.ndarray
) -> Iterator[_Step]:
    """Dispatch `count` steps, without waiting for any of them."""
    # Rows end together at a bucket's edge, wherever their padding was.
    width = bucket(int(mask.sum(axis=1).max()))
    capacity = cache_capacity(width + count)
    tokens, real = np.zeros((len(prompt), capacity), np.int32), np.zeros((len(prompt), capacity), bool)
    for row, (ids, keep) in enumerate(zip(prompt, mask, strict=True)):
        tokens[row, width - keep.sum() : width], real[row, width - keep.sum() : width] = ids[keep], True

    stack = Stack.of(model)
    sampler = Sampler.of(options, model.config.vocab_size, prompt.shape[1])
    pad = np.int32(next(id for id in (options.pad_token_id, *options.eos_token_id, 0) if id is not None))
    progress = _Progress(tokens, real, np.int32(width), np.int32(0), np.zeros(len(prompt), bool), key)
    inputs, cache = _as_inputs(tokens[:, :width], real[:, :width]), None
    for _ in range(count):
        if not options.use_cache:
            inputs = _as_inputs(np.asarray(progress.tokens), np.asarray(progress.mask))
        starts_cache = options.use_cache and cache is None
        hidden, cache, _ = stack.run(inputs, cache, capacity=capacity * starts_cache, donate_cache=True)
        if hidden.shape[1] > 1:
            hidden, progress = _newest(stack.shell, hidden, progress)
        progress, inputs, step = _advance(stack.shell, hidden, progress, sampler, pad)
        yield step


def _as_inputs(tokens: np.ndarray, mask: np.ndarray) -> dict[str, Any]:
    positions = np.maximum(mask.cumsum(axis=1, dtype=np.int32) - 1, 0)
    return {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}


def _one_ahead(steps: Iterator[_Step]) -> Iterator[_Step]:
    """Dispatch each step before reading the last, so that the devices never wait for Python."""
    waiting = next(steps)
    for step in steps:
        yield waiting
        waiting = step
    yield waiting


@piece
def _newest(model: LanguageModel, hidden: jax.Array, progress: _Progress) -> tuple[jax.Array, _Progress]:
    """The last token's hidden state. Both results are laid out as in later steps, so `_advance` compiles once."""
    shard = model.activation_sharding
    newest = jax.lax.dynamic_slice_in_dim(hidden, progress.length - 1, 1, axis=1)
    return shard.hidden(newest), jax.tree.map(shard.whole, progress)


@piece
def _advance(
    model: LanguageModel, hidden: jax.Array, progress: _Progress, sampler: Sampler, pad: jax.Array
) -> tuple[_Progress, dict[str, Any], _Step]:
    """Choose each row's next token, and make the next step's inputs."""
    logits = model.logits(hidden)[:, 0].astype(jnp.float32)
    rows = jnp.arange(len(logits))[:, None]
    seen = jnp.zeros(logits.shape, bool).at[rows, progress.tokens].max(progress.mask)
    scores = sampler.scores(logits, seen, progress.step)
    chosen = sampler.choose(scores, jax.random.fold_in(jax.random.wrap_key_data(progress.key), progress.step))

    # A finished row keeps decoding what it chose, since `pad` may lie outside the vocabulary.
    inputs = {"input_ids": chosen[:, None], "position_ids": progress.mask.sum(axis=1, keepdims=True, dtype=jnp.int32)}
    after = _Progress(
        progress.tokens.at[:, progress.length].set(chosen),
        progress.mask.at[:, progress.length].set(True),
        progress.length + 1,
        progress.step + 1,
        progress.done | sampler.stops[chosen],
        progress.key,
    )
    broken = (~progress.done & ~(jnp.isfinite(scores.max(axis=-1)) & ~jnp.isnan(logits).any(axis=-1))).any()
    small = after, inputs, (jnp.where(progress.done, pad, chosen), after.done.all(), broken)
    after, inputs, (tokens, finished, broken) = jax.tree.map(model.activation_sharding.whole, small)
    return after, inputs, _Step(tokens, finished, broken, scores, logits)
