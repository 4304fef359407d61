"""Batches that depend on nothing but the seed, the epoch and their index, so that a run resumes exactly."""

from typing import Any

import numpy as np

from easydel.training.data.documents import IGNORE
from easydel.training.data.examples import Examples, check_count
from easydel.training.data.packing import choose_widths, pack_in_order, pack_tightly


class Batches:
    """`len()` batches an epoch, each `[batch_size, T]` with `T` one of `widths`.

    With `packing`, examples share rows and no example is split. The rows are made once, so that every epoch has as
    many batches, and shuffled as rows. A short last batch is filled with rows that are wholly masked.
    """

    def __init__(
        self,
        examples: Examples,
        batch_size: int,
        *,
        max_length: int,
        packing: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        check_count("batch_size", batch_size, least=1)
        check_count("max_length", max_length, least=2)
        check_count("seed", seed, least=0)
        lengths = examples.lengths
        if lengths.max() > max_length:
            raise ValueError(f"An example has {lengths.max()} tokens, but max_length is {max_length}.")
        self.examples, self.batch_size, self.packing = examples, batch_size, packing
        self._shuffle, self._seed = shuffle, int(seed)

        if not packing:
            self._rows = [[index] for index in range(len(examples))]
        elif shuffle:
            self._rows = pack_tightly(lengths, max_length, self._permutation(len(examples), 0))
        else:
            self._rows = pack_in_order(lengths, max_length)
        self._lengths = np.array([lengths[row].sum() for row in self._rows]) if packing else lengths
        self._count = len(self._rows) // batch_size if drop_last else -(-len(self._rows) // batch_size)
        if not self._count:
            raise ValueError(
                f"The data makes {len(self._rows)} row(s), so dropping the last batch of {batch_size} leaves none. "
                "Lower the batch size, or keep the last batch."
            )
        self._order: tuple[int, np.ndarray] | None = None
        needs = [int(self._lengths[self._chosen(0, index)].max()) for index in range(self._count)]
        self.widths = choose_widths(needs, int(self._lengths.max()), max_length)

    def __len__(self) -> int:
        return self._count

    def width(self, epoch: int, index: int) -> int:
        check_count("epoch", epoch, least=0)
        if not 0 <= index < len(self):
            raise IndexError(f"There is no batch {index}: an epoch has {len(self)}.")
        longest = self._lengths[self._chosen(epoch, index)].max(initial=0)
        return next(width for width in self.widths if width >= longest)

    def get(self, epoch: int, index: int, width: int = 0) -> dict[str, np.ndarray]:
        """The arguments of `model.compute_loss`, as int32. Padding is on the right, with id 0 and segment 0."""
        width, chosen = max(width, self.width(epoch, index)), self._chosen(epoch, index)
        names = ("input_ids", "attention_mask", "labels", *(("position_ids", "segment_ids") if self.packing else ()))
        batch = {name: np.zeros((self.batch_size, width), np.int32) for name in names}
        batch["labels"][:] = IGNORE
        for row, members in enumerate(self._rows[number] for number in chosen):
            start = 0
            for segment, member in enumerate(members, 1):
                values: dict[str, Any] = self.examples[member]
                length = len(values["input_ids"])
                values |= {"attention_mask": 1, "position_ids": np.arange(length), "segment_ids": segment}
                for name in names:
                    batch[name][row, start : start + length] = values[name]
                start += length
        return batch

    def count_tokens(self, batch: dict[str, np.ndarray]) -> int:
        return int(batch["attention_mask"].sum())

    @property
    def columns(self) -> dict[str, Any]:
        """What another host's batches must have in common with these."""
        return {"input_ids": "text"}

    @property
    def outline(self) -> dict[str, Any]:
        """The sizes that `match` evens out."""
        return {"count": self._count, "widths": list(map(int, self.widths))}

    def match(self, outlines: list[dict[str, Any]], count: int) -> None:
        """Take shapes that suit every host's rows, and give `count` batches, which past our own are wholly masked."""
        self._count = count
        self.widths = tuple(max((outline["widths"] for outline in outlines), key=max))

    def _chosen(self, epoch: int, index: int) -> np.ndarray:
        order = self._order
        if order is None or order[0] != epoch:
            count = len(self._rows)
            order = self._order = epoch, self._permutation(count, epoch + 1) if self._shuffle else np.arange(count)
        return order[1][index * self.batch_size : (index + 1) * self.batch_size]

    def _permutation(self, count: int, stream: int) -> np.ndarray:
        # NumPy promises that RandomState's numbers never change, which it doesn't for Generator's.
        return np.random.RandomState([self._seed % 2**32, self._seed >> 32, stream]).permutation(count)
