"""Hashes that name a product by what it depends on, and the seeds derived from them."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

KEY_LENGTH = 32


def digest(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:KEY_LENGTH]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:KEY_LENGTH]


def key_of(*inputs: object) -> str:
    return digest(json.dumps(inputs, sort_keys=True, default=_plain).encode())


def seed_of(*inputs: object) -> int:
    return int(key_of(*inputs)[:7], 16)


def _plain(value: object) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, np.ndarray):
        return [str(value.dtype), value.shape, digest(value.tobytes())]
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"{type(value)} cannot be part of a key")
