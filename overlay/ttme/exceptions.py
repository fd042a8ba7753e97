"""Exceptions that are reported as a message and an exit code, never as a traceback."""


class TtmeError(Exception):
    """A check or a run failed. The message names the cause and the fix."""

    exit_code = 1


class UsageError(TtmeError):
    """The user's input is invalid."""

    exit_code = 2


class UnrecoverableRunError(TtmeError):
    """The run cannot succeed with its settings, so resuming it would fail again."""
