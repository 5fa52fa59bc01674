"""Learned rankers, as JSON."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from kgraph.errors import FormatError
from kgraph.io.document import expect_keys, within
from kgraph.io.records import decode_at, decode_record, encode_record
from kgraph.planning.tuning.database import Hardware
from kgraph.planning.tuning.ranker import Ranker


def encode_ranker(ranker: Ranker) -> dict[str, Any]:
    return {
        "hardware": encode_record(ranker.hardware),
        "features": list(ranker.feature_names),
        "sha256": _checksum(ranker.feature_names, ranker.model),
        "model": ranker.model,
    }


def decode_ranker(body: dict[str, Any]) -> Ranker:
    expect_keys(body, ("hardware", "features", "sha256", "model"))
    with within("hardware"):
        hardware = decode_record(Hardware, body["hardware"])
    names, model = decode_at("features", tuple[str, ...], body["features"]), decode_at("model", str, body["model"])
    with within("model"):
        if body["sha256"] != _checksum(names, model):
            raise FormatError("it is damaged: with its features, it does not match the checksum")
        return Ranker(model, names, hardware)


def _checksum(names: tuple[str, ...], model: str) -> str:
    return hashlib.sha256(json.dumps([names, model]).encode()).hexdigest()
