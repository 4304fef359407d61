import logging

import pytest


@pytest.fixture(autouse=True)
def view_failures():
    """Fail the test if a view's callback raised, even where ipywidgets swallowed the exception."""
    records = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = records.append
    logger = logging.getLogger("easydel_widgets")
    logger.addHandler(handler)
    yield records
    logger.removeHandler(handler)
    assert not records, [record.exc_info[1] for record in records]
