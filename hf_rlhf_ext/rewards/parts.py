"""Cutting a text into parts of about equal length, without cutting a sentence or else a word."""

import re
from itertools import pairwise

_SENTENCE_END = re.compile(
    r"""
    [.!?](?=\.{3,}\s*$)               # a sentence, and then only dots
    | [.!?…]+["'”’)\]]*(?=\s)         # not the point in 3.5 or in imdb.com
    | [。！？]+
    """,
    re.VERBOSE,
)
_ABBREVIATION = re.compile(r"(?<![\w'’])(?:Mr|Mrs|Ms|Dr|Prof|St|Jr|Sr|Lt|Sgt|Capt|Vol|vs|e\.g|i\.e|[A-HJ-Z])\.$")
_WORD_END = re.compile(r"(?<=\S)(?=\s+\S)")
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\d_]+(?:['’][^\W\d_]+)*")  # unspaced scripts: a character


def cut_into_parts(text: str, count: int) -> list[tuple[int, int]]:
    """The (start, end) of `count` parts that cover `text`. The last ones are empty if it has too few words."""
    sentence_ends = [
        match.end()
        for match in _SENTENCE_END.finditer(text)
        if match.end() < len(text) and not _ABBREVIATION.search(text, max(match.end() - 5, 0), match.end())
    ]
    word_ends = [match.start() for match in _WORD_END.finditer(text)]
    ideal = [len(text) * part / count for part in range(1, count)]

    cuts: list[int] = []
    for places in (sentence_ends, word_ends):
        places = [place for place in places if place not in cuts]
        while ideal and places:
            _, target, place = min((abs(place - target), target, place) for target in ideal for place in places)
            cuts.append(place)
            ideal.remove(target)
            places.remove(place)
    edges = [0, *sorted(cuts), *[len(text)] * (len(ideal) + 1)]
    return list(pairwise(edges))


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold())
