"""Schema migrations and default settings for stores of older formats.

A migration only adds tables. For a reader they are temporary, so a shared or read-only run is never changed.
"""

import json
from pathlib import Path
from typing import Any

from ttme.core.arms import get_arm
from ttme.exceptions import TtmeError
from ttme.store.database import Database

SCHEMA_VERSION = 5

# The values that were in effect for a run whose store lacks these settings.
_LEGACY_DEFAULTS: dict[str, Any] = {
    "api": "tokens",
    "thinking": None,
    "start_from": None,
    "start_entry": None,
    "score_metric": None,
}
_LEGACY_SECTION_DEFAULTS: dict[str, dict[str, Any]] = {
    "method": {},
    "memory": {"thinking": None, "selection": "in_turn"},
    "limits": {"score_seconds": 60.0},
    "stop": {"target": None, "patience": None, "tokens": None},
    "chat": {"omit": [], "length_field": "max_tokens", "extra_body": ""},
}


def migrate_schema(db: Database, path: Path, is_persistent: bool) -> None:
    if (stored_version := db.fetch_value("PRAGMA user_version")) == SCHEMA_VERSION:
        return
    if not stored_version:
        raise TtmeError(f"{path} is a database, but not one that TTME wrote.")
    if stored_version not in _MIGRATIONS:
        problem = f"{path.parent} has store format {stored_version}, and this TTME reads up to {SCHEMA_VERSION}"
        raise TtmeError(f"{problem}. Upgrade TTME.")
    with db.begin_transaction("IMMEDIATE" if is_persistent else "DEFERRED"):
        for version in range(stored_version, SCHEMA_VERSION):
            _MIGRATIONS[version](db, "main" if is_persistent else "temp")
        if is_persistent:
            db.execute_sql(f"PRAGMA user_version = {SCHEMA_VERSION}")


def _create_tables(db: Database, schema: str, **columns_by_table: str) -> None:
    for table, columns in columns_by_table.items():
        db.execute_sql(f"CREATE TABLE {schema}.{table} ({columns})")


def _migrate_format_1(db: Database, schema: str) -> None:
    statements = "step INTEGER, slot INTEGER, text TEXT NOT NULL, PRIMARY KEY (step, slot)"
    method_states = "step INTEGER PRIMARY KEY, text TEXT NOT NULL, complete INTEGER NOT NULL"
    _create_tables(db, schema, statements=statements, method_states=method_states)
    # Format 1 supported only the built-in method, whose state is complete once each of its memories is updated.
    arm = get_arm(json.loads(db.fetch_value("SELECT value FROM meta WHERE key = 'settings'"))["arm"])
    tables = {"steps": True, "guideline_updates": arm.has_guidelines, "strategy_updates": arm.has_strategies}
    steps = " INTERSECT ".join(f"SELECT step FROM {table}" for table, is_used in tables.items() if is_used)
    db.execute_sql(f"INSERT INTO method_states SELECT step, '', 1 FROM ({steps})")


def _migrate_format_2(db: Database, schema: str) -> None:
    givens = "step INTEGER, slot INTEGER, construction TEXT NOT NULL, PRIMARY KEY (step, slot)"
    assessments = "candidate TEXT PRIMARY KEY, metrics TEXT NOT NULL, feedback TEXT"
    _create_tables(db, schema, givens=givens, assessments=assessments)


def _migrate_format_3(db: Database, schema: str) -> None:
    best_draws = "step INTEGER PRIMARY KEY, scores TEXT NOT NULL"
    training_metrics = (
        "step INTEGER PRIMARY KEY, loss REAL NOT NULL, kl REAL NOT NULL, grad_norm REAL, logprob_gap REAL NOT NULL,"
        " shared_lengths TEXT NOT NULL, unscored_lengths TEXT NOT NULL"
    )
    _create_tables(db, schema, best_draws=best_draws, training_metrics=training_metrics)


def _migrate_format_4(db: Database, schema: str) -> None:
    _create_tables(db, schema, effects="step INTEGER PRIMARY KEY, effects TEXT NOT NULL")
    holdouts = "candidate TEXT PRIMARY KEY, score REAL, error TEXT NOT NULL, metrics TEXT NOT NULL, draws TEXT NOT NULL"
    _create_tables(db, schema, holdouts=holdouts, private_metrics="candidate TEXT PRIMARY KEY, metrics TEXT NOT NULL")


_MIGRATIONS = {1: _migrate_format_1, 2: _migrate_format_2, 3: _migrate_format_3, 4: _migrate_format_4}


def apply_legacy_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    sections = {name: values | settings.get(name, {}) for name, values in _LEGACY_SECTION_DEFAULTS.items()}
    used_tinker = settings.get("framework") == "tttdiscover" and get_arm(settings["arm"]).has_training
    sections["training"] = {"backend": "tinker" if used_tinker else "auto"} | settings.get("training", {})
    return _LEGACY_DEFAULTS | settings | sections
