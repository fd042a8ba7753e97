"""Invalid arguments to the Python interface."""

import pytest

import ttme


def test_invalid_argument_raises_and_creates_no_file(tmp_path):
    with pytest.raises(ttme.UsageError, match=r"no setting stpes. Did you mean steps"):
        ttme.run("tttdiscover", out=tmp_path / "run", stpes=1)
    with pytest.raises(ttme.UsageError, match="not a run directory"):
        ttme.load(tmp_path)
    assert not any(tmp_path.iterdir())


STUDY = {"framework": "tttdiscover", "tasks": ["demo"], "arms": ["none"], "seeds": [0]}


@pytest.mark.parametrize(
    ("function", "arguments", "keywords", "message"),
    [
        ("study", [], STUDY | {"stpes": 1}, "^ttme.study: there is no setting stpes"),
        ("study", [], STUDY | {"seeds": None}, "^ttme.study: seeds: Field required"),
        ("study", [], STUDY | {"tasks": "demo"}, "tasks='demo' should be a non-empty list"),
        ("study", [], STUDY | {"budget": object()}, "budget=<object"),
        ("study", [], STUDY | {"sweep": {"budget": [1, None]}}, "cannot have None"),
        ("study", ["small"], {"seeds": [1]}, "seeds comes from small"),
        ("probe", ["."], {"parents": 0}, "Invalid value for '--parents'"),
        ("compare", [], {}, "one or more runs"),
        ("compare", ["."], {"format": "pdf"}, "no format 'pdf'"),
        ("report", ["."], {"out": "report.txt"}, "ends in .html"),
    ],
)
def test_error_names_the_invalid_argument(function, arguments, keywords, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ttme.UsageError, match=message):
        getattr(ttme, function)(*arguments, **keywords)
    assert not any(tmp_path.iterdir())
