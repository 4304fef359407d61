import functools

import pytest

from manual import stand_ins


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """From a model's name to the folder of a tiny random one with its tokenizer."""

    @functools.cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp("stand-in") / "model"
        stand_ins.build(name, folder)
        return str(folder)

    return folder_of
