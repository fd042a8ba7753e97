"""Unconstrained replies of SmolLM3-3B from real runs. The expected values are model-labelled."""

import json
from pathlib import Path

import pytest

from tests.unit.methods.fakes import make_strategies
from ttme.core.memory import Strategy
from ttme.methods.ttme import replies

RECORDS = [json.loads(line) for line in Path(__file__).with_name("recorded_replies.jsonl").read_text().splitlines()]


def parse_reply(operation, reply, notes=0, families=()):
    strategies = [Strategy(strategy_id, label, label, "") for strategy_id, label in dict(families).items()]
    match operation:
        case "distill":
            return replies.parse_guidelines(reply)
        case "extract":
            return replies.parse_notes(reply)
        case "group":
            return [
                getattr(target, "id", target)
                for _, target in sorted(replies.parse_grouping(reply, notes, strategies).items())
            ]
        case "consolidate":
            return {
                "starts": replies.parse_entry(reply)[:30],
                "summary": replies.build_summary("Label", replies.parse_entry(reply), 400),
            }
        case "select":
            return replies.parse_selection(reply, make_strategies(12))
    return replies.parse_direction(reply, 700)


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record["input"]["operation"])
def test_recorded_reply_parses_to_its_expected_value(record):
    assert parse_reply(**record["input"]) == record["expected"]
