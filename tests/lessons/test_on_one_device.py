"""As on Colab, and with no torch."""

import pytest

from lessons.harness import LESSONS, run_small

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("lesson", LESSONS)
def test_a_lesson_and_its_answers_run(lesson, tmp_path, stand_in):
    shown = run_small(lesson, tmp_path, stand_in, 1)
    assert "<svg" in shown or "image/png" in shown
    assert ("Skipped: transformers needs torch" in shown) == (lesson == "07_qlora")
