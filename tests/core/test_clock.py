"""What the clock shows on a terminal."""

import pytest

from compressnas.core.clock import Clock


@pytest.mark.parametrize("terminal", [True, False])
@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("a[/b].onnx", "a[/b].onnx"),
        ("[red]x[/red] :smile: {task}", "[red]x[/red] :smile: {task}"),
        ("a\x1b]0;title\x07\r\nb\x9b", r"a\x1b]0;title\x07\r\nb\x9b"),
        ("mod\u00e8le\udcff\u202e", "mod\u00e8le" + r"\udcff\u202e"),
    ],
    ids=["closing tag", "markup", "control characters", "undecodable"],
)
def test_names_stay_text(terminal, name, shown, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    clock = Clock(10, show=True)
    with clock.stage(name) as advance:
        advance(0.5)
    assert shown in capsys.readouterr().err
    clock.say(name)
    assert shown in capsys.readouterr().err
    assert name in clock.summary()
