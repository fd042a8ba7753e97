"""Removing credentials from the files of jobs and run directories. A job has no network, so it needs none."""

import re
from fnmatch import fnmatchcase
from typing import Any

YAML_SUFFIXES = (".yaml", ".yml")
MAX_SCANNED_BYTES = 2**20

_PRIVATE_FILE_NAMES = (
    *("*.env", "*.env.*", "*.pem", "*.key", "*.p12", "id_rsa*", "id_ed25519*", "*credential*", "secrets.*", "*netrc"),
    *("*.bak", "*.orig", "*.old", "*.swp"),
)
_PRIVATE_KEY_PATTERN = re.compile(r"^llm$|api[_-]?(key|base)", re.IGNORECASE)
_CREDENTIAL_KEY_PATTERN = re.compile(r"(^|[_.-])(token|secret|secret_key|access_key|password|passwd)$", re.IGNORECASE)
_CREDENTIAL_VALUE_PATTERN = re.compile(r"[\w./+=:@!$-]{6,}")
_CREDENTIAL_PATTERN = re.compile(
    rb"\b(?:sk-(?=[\w-]*\d)[\w-]{20,}|hf_[A-Za-z\d]{30,}|gh[pousr]_\w{30,}|tml-[\w-]{20,}|AKIA[A-Z\d]{16}|AIza[\w-]{35})"
    rb"|(?<=PRIVATE KEY-----)[^-]{64,}"
)
_ASSIGNMENT_PATTERN = re.compile(
    rb"(?i)((?:api[_-]?key|(?:secret|access)_key|(?:hf|hub|api|auth|access|github)_token|client_secret)"
    rb"""["']?\]?[ \t]*[:=][ \t]*(["']?))([\w./+-]{8,})(?=\2)"""
)


def is_private_name(name: str) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in _PRIVATE_FILE_NAMES)


def redact_file(name: str, data: bytes) -> bytes:
    """Return `data` without credentials. A binary file, or one over MAX_SCANNED_BYTES, is unchanged."""
    if name.endswith(YAML_SUFFIXES):
        data = _redact_yaml(data)
    if len(data) > MAX_SCANNED_BYTES or b"\0" in data:
        return data

    def redact_assignment(match: re.Match[bytes]) -> bytes:
        is_expression = name.endswith(".py") and not match[2]
        return match[0] if is_expression else match[1] + b"REDACTED"

    return _CREDENTIAL_PATTERN.sub(b"REDACTED", _ASSIGNMENT_PATTERN.sub(redact_assignment, data))


def redact_source(source: str) -> str:
    return redact_file("module.py", source.encode()).decode()


def remove_private_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: remove_private_keys(item) for key, item in value.items() if not _is_private_entry(str(key), item)}
    if isinstance(value, str):
        return redact_file("value", value.encode(errors="surrogatepass")).decode(errors="surrogatepass")
    return [remove_private_keys(item) for item in value] if isinstance(value, list) else value


def _is_private_entry(key: str, value: Any) -> bool:
    if _CREDENTIAL_KEY_PATTERN.search(key) and isinstance(value, str) and _CREDENTIAL_VALUE_PATTERN.fullmatch(value):
        return True
    return bool(_PRIVATE_KEY_PATTERN.search(key))


def _redact_yaml(data: bytes) -> bytes:
    """Remove only private keys, as an evaluator may read the rest. Reserialize, as comments may contain keys too."""
    import yaml

    if not re.search(rb"api[_-]?(key|base)|(llm|token|secret|_key|passw\w+)\W*:", data, re.IGNORECASE):
        return data
    try:
        documents = map(remove_private_keys, yaml.safe_load_all(data))
        return yaml.safe_dump_all(documents, sort_keys=False).encode()
    except (yaml.YAMLError, ValueError, RecursionError):
        return re.sub(rb"(?im)^.*(api[_-]?(key|base)|token|secret|_key|passw\w+)\W*:.*$", b"", data)
