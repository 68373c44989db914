"""The E2E restaurant descriptions (Novikova et al., 2017; Dušek et al., 2019), as rows for `JsonFields`."""

import csv
import random
import re
from typing import Any

from .data import DATA

KEYS = {
    "name": "name",
    "eatType": "type",
    "food": "food",
    "priceRange": "price",
    "area": "area",
    "familyFriendly": "family",
    "near": "near",
}
"""E2E's name for each field, and the key that the prompt asks for."""
HELD_OUT_NAMES = ("The Punter", "The Waterman", "The Plough")
FIELDS = (
    'the keys name, type, food, price, area, family and near. family is "yes" or "no". price is "cheap", "moderate", '
    '"high", "less than £20", "£20-25" or "more than £30". Write only the JSON.'
)


def restaurant_rows(count: int, *, per_answer: int, held_out: bool, seed: int) -> list[dict[str, Any]]:
    """Rows whose answer is one object, or a list of `per_answer` objects. No held-out restaurant is trained on."""
    described = [pair for pair in _descriptions() if (pair[1]["name"] in HELD_OUT_NAMES) == held_out]
    random.Random(seed).shuffle(described)
    rows = []
    for start in range(0, count * per_answer, per_answer):
        texts, truths = zip(*described[start : start + per_answer], strict=True)
        if per_answer == 1:
            prompt = f"{texts[0]}\n\nDescribe the restaurant as one JSON object with {FIELDS}"
        else:
            numbered = "\n".join(f"{number}. {text}" for number, text in enumerate(texts, 1))
            prompt = f"{numbered}\n\nDescribe the restaurants as a JSON list of objects with {FIELDS}"
        truth = truths[0] if per_answer == 1 else list(truths)
        rows.append({"prompt": [{"role": "user", "content": prompt}], "ground_truth": truth})
    return rows


def _descriptions() -> list[tuple[str, dict[str, str]]]:
    """Each description that has exactly the seven fields, with their values."""
    described = []
    with (DATA / "e2e_restaurants.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            fields = re.findall(r"(\w[\w ]*)\[(.*?)\]", row["mr"])
            if sorted(name for name, _ in fields) == sorted(KEYS):
                described.append((row["ref"], {key: dict(fields)[name] for name, key in KEYS.items()}))
    return described
