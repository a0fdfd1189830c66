"""Evidence that real jobs gave, each beside the report that it must give."""

import json
import types
import typing
from pathlib import Path

import pytest

from safecoll._checks.exchange.evidence import Evidence, Inquiry
from safecoll._checks.watchdog.loop import CHECKS
from safecoll._core.settings import settings

SAVED = sorted(Path(__file__).with_name("evidence").glob("*.json"))


def build(kind, data):
    """A record is saved by the names of its fields, or as a list of them."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if data is None:
        return None
    if origin in (types.UnionType, typing.Union):
        return build(parts[0], data)
    if hasattr(kind, "_fields"):
        hints = typing.get_type_hints(kind)
        fields = data.items() if isinstance(data, dict) else zip(hints, data, strict=False)
        return kind(**{name: build(hints[name], value) for name, value in fields})
    if isinstance(data, dict):
        return {parts[0](key): build(parts[1], value) for key, value in data.items()}
    if isinstance(data, list):
        is_uniform = origin is list or parts[-1] is ...
        return origin(map(build, [parts[0]] * len(data) if is_uniform else parts, data))
    return data


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_the_report_of(path, monkeypatch):
    saved = json.loads(path.read_text("utf-8"))
    for name, value in saved["settings"].items():
        monkeypatch.setattr(settings, name, value)
    inquiry, evidence = build(Inquiry, saved["inquiry"]), build(Evidence, saved["evidence"])
    evidence = evidence._replace(store_has_ended=saved["store_has_ended"])

    [check] = (each for each in CHECKS if each.topic == inquiry.topic)
    report = evidence.completed(check.detect(inquiry, evidence).report).as_dict()
    assert report.pop("text") + "\n" == path.with_suffix(".txt").read_text("utf-8")
    assert report.pop("id") and report == saved["report"]
