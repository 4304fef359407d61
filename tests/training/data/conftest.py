import pytest
import tokenizers
import transformers

CONTROLS = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>"),
]


@pytest.fixture(scope="session")
def make_tokenizer():
    """Byte-level BPE that adds a BOS, pads with its EOS, and merges a space with the `Y` or `Yes` after it."""

    def make(template=None, wrap="<s> $A", trim_offsets=False):
        merges = [("Ġ", "Y"), ("ĠY", "e"), ("ĠYe", "s")]
        pieces = [*CONTROLS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
        core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = tokenizers.decoders.ByteLevel()
        core.add_special_tokens(CONTROLS)
        wrapper = tokenizers.processors.TemplateProcessing(single=wrap, special_tokens=[("<s>", 0), ("</s>", 1)])
        core.post_processor = tokenizers.processors.Sequence(
            [tokenizers.processors.ByteLevel(trim_offsets=trim_offsets), wrapper]
        )
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
        )

    return make


@pytest.fixture(scope="session")
def show():
    """Rows as text, with «» around each run of tokens that has a loss."""
    from easydel.training.data import load_examples

    def show(rows, tokenizer, max_length=512, **options):
        texts = []
        for example in load_examples(rows, tokenizer, max_length=max_length, vocab_size=60_000, **options):
            runs = []
            for token, label in zip(example["input_ids"].tolist(), example["labels"].tolist(), strict=True):
                assert label in (token, -100)
                if not runs or runs[-1][0] != (label == token):
                    runs.append((label == token, []))
                runs[-1][1].append(token)
            texts.append("".join(("«{}»" if loss else "{}").format(tokenizer.decode(ids)) for loss, ids in runs))
        return texts

    return show
