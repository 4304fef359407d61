"""The shapes of well-known models, so that they can be planned with no network and no access token."""

from typing import Any, NamedTuple


class Preset(NamedTuple):
    """A published model of Llama's shape. `repo` is where its weights are."""

    repo: str
    layers: int
    width: int
    mlp: int
    heads: int
    kv_heads: int
    vocab: int
    positions: int
    tied: bool = False

    @property
    def config(self) -> dict[str, Any]:
        """The part of its `config.json` that decides shapes. To run the model, load `repo`."""
        return {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.mlp,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocab,
            "max_position_embeddings": self.positions,
            "tie_word_embeddings": self.tied,
        }


PRESETS = {
    "smollm2-135m": Preset("HuggingFaceTB/SmolLM2-135M", 30, 576, 1536, 9, 3, 49152, 8192, tied=True),
    "smollm2-360m": Preset("HuggingFaceTB/SmolLM2-360M", 32, 960, 2560, 15, 5, 49152, 8192, tied=True),
    "tinyllama-1.1b": Preset("TinyLlama/TinyLlama-1.1B-Chat-v1.0", 22, 2048, 5632, 32, 4, 32000, 2048),
    "llama-3.2-1b": Preset("meta-llama/Llama-3.2-1B", 16, 2048, 8192, 32, 8, 128256, 131072, tied=True),
    "smollm2-1.7b": Preset("HuggingFaceTB/SmolLM2-1.7B", 24, 2048, 8192, 32, 32, 49152, 8192, tied=True),
    "llama-3.2-3b": Preset("meta-llama/Llama-3.2-3B", 28, 3072, 8192, 24, 8, 128256, 131072, tied=True),
    "llama-2-7b": Preset("meta-llama/Llama-2-7b-hf", 32, 4096, 11008, 32, 32, 32000, 4096),
    "llama-3-8b": Preset("meta-llama/Meta-Llama-3-8B", 32, 4096, 14336, 32, 8, 128256, 8192),
    "llama-2-13b": Preset("meta-llama/Llama-2-13b-hf", 40, 5120, 13824, 40, 40, 32000, 4096),
    "llama-3-70b": Preset("meta-llama/Meta-Llama-3-70B", 80, 8192, 28672, 64, 8, 128256, 8192),
    "llama-3.1-405b": Preset("meta-llama/Llama-3.1-405B", 126, 16384, 53248, 128, 8, 128256, 131072),
}
_OTHER_NAMES = {"llama-3-405b": "llama-3.1-405b"}


def find_preset(name: str) -> Preset | None:
    """The preset of this name, in any letter case."""
    return PRESETS.get(_OTHER_NAMES.get(name.lower(), name.lower()))
