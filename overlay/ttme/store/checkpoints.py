"""Replays and archive checkpoints, which only a resumed run reads. Both are pruned as steps finish."""

from typing import Any, NamedTuple

from ttme.store.database import Table, pack_value, unpack_value


class ReplayRecord(NamedTuple):
    """A result, and the digest of the inputs that produced it."""

    fingerprint: str | None
    result: Any


class ReplayTable(Table):
    """The tokens of candidates' replies, and the results of jobs."""

    def put_replay(self, key: str, step: int, replay: ReplayRecord) -> None:
        self.db.put_row("replays", key=key, step=step, data=pack_value(replay))

    def find_replay(self, key: str) -> ReplayRecord | None:
        data = self.db.fetch_value("SELECT data FROM replays WHERE key = ?", key)
        return ReplayRecord(*unpack_value(data)) if data else None

    def get_keys(self) -> set[str]:
        return {key for (key,) in self.db.execute_sql("SELECT key FROM replays")}

    def delete_replays(self, steps: range) -> None:
        self.db.execute_sql("DELETE FROM replays WHERE step >= ? AND step < ?", steps.start, steps.stop)


class CheckpointTable(Table):
    """The framework's archive after each step, in a format that its adapter defines."""

    def put_checkpoint(self, step: int, archive: Any) -> None:
        self.db.put_row("checkpoints", step=step, data=pack_value(archive))

    def find_checkpoint(self, step: int) -> Any:
        data = self.db.fetch_value("SELECT data FROM checkpoints WHERE step = ?", step)
        return data and unpack_value(data)

    def delete_earlier_checkpoints(self, step: int) -> None:
        self.db.execute_sql("DELETE FROM checkpoints WHERE step < ?", step)
