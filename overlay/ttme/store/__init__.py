"""Typed access to the SQLite file in a run directory. No other package contains SQL."""

from ttme.store.calls import CallRecord, CallTotals
from ttme.store.candidates import CandidateRecord, ParentRecord
from ttme.store.database import DiskError, compute_digest, encode_text
from ttme.store.holdouts import HoldoutRecord
from ttme.store.steps import BestRecord, StepRecord, TrainingMetrics, TrainingRecord
from ttme.store.store import BEST_CONSTRUCTION_FILE, BEST_PROGRAM_FILE, STORE_FILE, Store, open_store

__all__ = [
    "BEST_CONSTRUCTION_FILE",
    "BEST_PROGRAM_FILE",
    "STORE_FILE",
    "BestRecord",
    "CallRecord",
    "CallTotals",
    "CandidateRecord",
    "DiskError",
    "HoldoutRecord",
    "ParentRecord",
    "StepRecord",
    "Store",
    "TrainingMetrics",
    "TrainingRecord",
    "compute_digest",
    "encode_text",
    "open_store",
]
