"""The decoding loop. It runs on the host, over compiled pieces, so that it can stream, stop and be interrupted."""

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from easydel.generation import beams
from easydel.generation.decoding import Decoding, LanguageModel, Progress, no_choice, one_ahead
from easydel.generation.options import Options
from easydel.generation.prompt import Prompt
from easydel.generation.sampling import Rule, Sampler
from easydel.layers.pieces import piece
from easydel.layers.stack import Stack
from easydel.sharding import hosts
from easydel.utils.errors import UnsupportedError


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
    sequences_scores: np.ndarray | None = None  # from beam search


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
    *,
    per_token: Mapping[str, Any] | None = None,
    shared: Mapping[str, Any] | None = None,
    stack: Stack | None = None,
    rule: Rule | None = None,
) -> GenerateOutput:
    """Continue each row of `input_ids`.

    `per_token` and `shared` are further inputs for the model's `begin`, given to it with the prompt only. Those in
    `per_token` are [B, T, ...]: they are moved and copied with the tokens, and are zero elsewhere; `inputs_embeds`
    among them stands in for `input_ids`. Those in `shared`, such as an encoder's memory, are passed as they are.
    `stack` has the blocks to run, where those are not all of the model's.
    """
    with ending_on_error(streamer):
        prompt = Prompt.read(input_ids, attention_mask, per_token or {}, options, model.config.vocab_size)
        count = _count_new_tokens(options, prompt, model.config.learned_positions)
        sampler = Sampler.of(options, model.config.vocab_size, prompt.tokens.shape[1], count, rule)
        settings: dict[str, Any] = {"count": count, "use_cache": options.use_cache, "fused": options.fuse_steps}
        start = functools.partial(Decoding, model, stack or Stack.of(model), prompt, shared or {}, **settings)
        if hosts.spans_hosts(model):
            facts = {
                "prompt": (prompt.tokens, prompt.mask),
                "options": (vars(options),),
                "prng_key": (as_key(prng_key),),
            }
            advice = "Call generate with the same arguments on every host."
            hosts.agree(advice, **{name: hosts.digest(*values) for name, values in facts.items()})
        given = prompt.tokens.repeat(options.num_return_sequences, axis=0)
        if options.num_beams == 1:
            outputs = _sample(start, given, sampler, count, options, as_key(prng_key), streamer)
        elif streamer is None:
            outputs = _search(start, given, sampler, count, options, as_key(prng_key))
        else:
            raise UnsupportedError("Beam search can't stream: a later step may change any token. Pass num_beams=1.")
    if streamer is not None:
        streamer.end()
    return outputs


@contextlib.contextmanager
def ending_on_error(streamer: Streamer | None) -> Iterator[None]:
    """A thread that reads the stream would otherwise wait for ever."""
    try:
        yield
    except BaseException:
        if streamer is not None:
            streamer.end()
        raise


def as_key(key: Any) -> np.ndarray:
    """A key's raw words, on the host, whether it came as a seed, a typed key or an old-style one."""
    if key is None or isinstance(key, numbers.Integral):
        return np.array(divmod(int(key or 0) % 2**64, 2**32), np.uint32)  # what jax.random.key does, with no compile
    return np.asarray(jax.random.key_data(key))


def _count_new_tokens(options: Options, prompt: Prompt, positions: int | None) -> int:
    longest = prompt.longest
    count = options.new_tokens(prompt.tokens.shape[1], None if positions is None else positions - longest)
    if positions is not None and longest + count > positions:
        raise ValueError(
            f"A prompt of {longest} tokens and {count} new ones need {longest + count} positions, but this model has "
            f"learned only {positions}. Shorten the prompt or lower max_new_tokens."
        )
    return count


class _Record:
    """Reads steps as they finish, and keeps the scores and logits that were asked for."""

    def __init__(self, options: Options) -> None:
        self.kept: dict[str, list[jax.Array]] = {n: [] for n in ("scores", "logits") if getattr(options, f"output_{n}")}

    def read(self, steps: Iterator[Any]) -> Iterator[Any]:
        for position, step in enumerate(one_ahead(steps), 1):
            if step.broken:
                raise no_choice(position)
            for name, kept in self.kept.items():
                kept.append(getattr(step, name))
            yield step

    def output(self, columns: list[np.ndarray], sequences_scores: np.ndarray | None = None) -> GenerateOutput:
        kept = {name: tuple(arrays) for name, arrays in self.kept.items()}
        return GenerateOutput(np.concatenate(columns, axis=1), **kept, sequences_scores=sequences_scores)


def _sample(
    start: Callable[..., Decoding],
    given: np.ndarray,
    sampler: Sampler,
    count: int,
    options: Options,
    key: np.ndarray,
    streamer: Streamer | None,
) -> GenerateOutput:
    decoding = start(copies=options.num_return_sequences, state=(np.zeros(len(given), bool), key))
    pad = np.int32(options.filler)
    columns, record = [given], _Record(options)
    if streamer is not None:
        streamer.put(given)
    for step in record.read(decoding.step(_advance, sampler, pad) for _ in range(count)):
        tokens = np.asarray(step.tokens)
        columns.append(tokens[:, None])
        if streamer is not None:
            streamer.put(tokens)
        if step.finished:
            break
    return record.output(columns)


def _search(
    start: Callable[..., Decoding], given: np.ndarray, sampler: Sampler, count: int, options: Options, key: np.ndarray
) -> GenerateOutput:
    searches = [beams.Search(options, count) for _ in range(len(given) // options.num_return_sequences)]
    decoding = start(copies=options.num_beams, state=beams.first_totals(len(searches), options.num_beams))
    record = _Record(options)
    for step in record.read(beams.beam_steps(decoding, sampler, count, key)):
        found = jax.device_get((step.best, step.going_on))
        for row, search in enumerate(searches):
            search.update(*(beams.Beams(*(part[row].tolist() for part in each)) for each in found))
        if all(search.done for search in searches):
            break
    tokens, scores = beams.results(searches, options)
    return record.output([given, tokens], scores)


@piece
def _advance(
    model: LanguageModel, hidden: jax.Array, progress: Progress, sampler: Sampler, pad: jax.Array
) -> tuple[Progress, dict[str, Any], _Step]:
    """Choose each row's next token, and make the next step's inputs."""
    done, key = progress.state
    logits = model.logits(hidden)[:, 0].astype(jnp.float32)
    scores = progress.scores(sampler, logits)
    chosen = sampler.choose(scores, jax.random.fold_in(jax.random.wrap_key_data(key), progress.step))

    # A finished row keeps decoding what it chose, since `pad` may lie outside the vocabulary.
    after, inputs = progress.extended(chosen, (done | sampler.stops[chosen], key))
    broken = (~done & ~(jnp.isfinite(scores.max(axis=-1)) & ~jnp.isnan(logits).any(axis=-1))).any()
    small = after, inputs, (jnp.where(done, pad, chosen), after.state[0].all(), broken)
    after, inputs, (tokens, finished, broken) = jax.tree.map(model.activation_sharding.whole, small)
    return after, inputs, _Step(tokens, finished, broken, scores, logits)
