import logging

import pytest

from plate_det2.utils.logger import has_progress_bars, setup_logger, track_progress


@pytest.fixture(autouse=True)
def reset_logger(monkeypatch):
    monkeypatch.setattr(logging.getLogger("plate_det2"), "handlers", [])
    monkeypatch.setenv("TTY_COMPATIBLE", "1")


def test_library_prints_nothing_before_setup(capsys):
    logging.getLogger("plate_det2.example").info("message")
    assert list(track_progress([1, 2], "Reading")) == [1, 2]
    assert not has_progress_bars()
    assert capsys.readouterr() == ("", "")


def test_setup_logger_prints_each_message_once_without_markup(capsys):
    setup_logger()
    setup_logger()
    logging.getLogger("plate_det2.example").info("%s", "[red]a[/b].png :fire:")
    assert has_progress_bars()
    assert capsys.readouterr() == ("", "[red]a[/b].png :fire:\n")
