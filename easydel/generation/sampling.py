"""From logits to the next token. Every setting is an array, so a new value never compiles again."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from easydel.generation.options import Options
from easydel.utils.frozen import static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """transformers' logits processors, in its order."""

    temperature: jax.Array
    top_k: jax.Array
    top_p: jax.Array
    min_p: jax.Array
    repetition_penalty: jax.Array
    fewest_tokens: jax.Array
    stops: jax.Array  # [V], as are the two below
    suppressed: jax.Array
    suppressed_at_first: jax.Array
    do_sample: bool = static()

    @classmethod
    def of(cls, options: Options, vocab_size: int, prompt_length: int) -> "Sampler":
        def marked(ids: tuple[int, ...]) -> np.ndarray:
            return np.isin(np.arange(vocab_size), ids)

        arrays = {
            "temperature": np.float32(options.temperature),
            "top_k": np.float32(options.top_k or np.inf),
            "top_p": np.float32(options.top_p if options.top_p < 1 else np.inf),
            "min_p": np.float32(options.min_p),
            "repetition_penalty": np.float32(options.repetition_penalty),
            "fewest_tokens": np.int32(options.fewest_new_tokens(prompt_length)),
            "stops": marked(options.eos_token_id),
            "suppressed": marked(options.suppress_tokens),
            "suppressed_at_first": marked(options.begin_suppress_tokens),
        }
        return cls(**jax.device_put(arrays), do_sample=bool(options.do_sample))

    def scores(self, logits: jax.Array, seen: jax.Array, step: jax.Array) -> jax.Array:
        """Process float32 logits [B, V]. `seen` marks each row's tokens so far; `step` counts the new ones."""
        penalised = jnp.where(logits < 0, logits * self.repetition_penalty, logits / self.repetition_penalty)
        banned = self.suppressed | (self.suppressed_at_first & (step == 0)) | (self.stops & (step < self.fewest_tokens))
        scores = jnp.where(banned, -jnp.inf, jnp.where(seen, penalised, logits))
        if not self.do_sample:
            return scores
        scores = scores / self.temperature
        scores = keep_highest(scores, jnp.ones_like(scores), self.top_k)
        scores = keep_highest(scores, jax.nn.softmax(scores), jnp.maximum(self.top_p, 1e-30))
        return jnp.where(scores >= scores.max(axis=-1, keepdims=True) + jnp.log(self.min_p), scores, -jnp.inf)

    def choose(self, scores: jax.Array, key: jax.Array) -> jax.Array:
        chosen = jax.random.categorical(key, scores) if self.do_sample else scores.argmax(axis=-1)
        return chosen.astype(jnp.int32)


def keep_highest(scores: jax.Array, weights: jax.Array, total: jax.Array) -> jax.Array:
    """Keep the fewest top scores whose weights reach `total`: top-k with weights of 1, top-p with probabilities.

    The threshold is found a bit at a time, in 32 sums. Sorting the vocabulary is far slower, most of all on a TPU.
    """
    bits = jax.lax.bitcast_convert_type(scores, jnp.uint32)
    ranks = jnp.where(bits >> 31, ~bits, bits | jnp.uint32(1 << 31))  # ordered as the floats are

    def try_bit(index: jax.Array, threshold: jax.Array) -> jax.Array:
        raised = threshold | (jnp.uint32(1 << 31) >> index.astype(jnp.uint32))
        reached = jnp.where(ranks >= raised, weights, 0).sum(axis=-1, keepdims=True) >= total
        return jnp.where(reached, raised, threshold)

    threshold = jax.lax.fori_loop(0, 32, try_bit, jnp.zeros_like(ranks[:, :1]))
    return jnp.where(ranks >= threshold, scores, -jnp.inf)
