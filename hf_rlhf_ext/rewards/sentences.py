"""Finding where the sentences of a completion end."""

import re

_STOPS = re.compile(r"""[.!?…]+["'”’)\]]*|[。！？]+""")
"""A run of stops, with any closing quotes. It has no lookahead, which would try again from every dot of a long run."""
_UNSPACED_STOPS = "。！？"
_ABBREVIATION = re.compile(r"(?<![\w'’])(?:Mr|Mrs|Ms|Dr|Prof|St|Jr|Sr|Lt|Sgt|Capt|Vol|vs|e\.g|i\.e|[A-HJ-Z])\.$")
_LONGEST_ABBREVIATION = len("Prof.")
_ELLIPSIS = "..."


def sentence_ends(text: str) -> list[int]:
    """The offsets at which one sentence ends and more text follows.

    Example:
        sentence_ends("Dr. No is 3.5 m. Fine!") == [16]
    """
    visible_end = len(text.rstrip())
    ends = []
    for stops in _STOPS.finditer(text):
        if stops.end() == visible_end and (length := _length_before_ellipsis(stops[0])):
            ends.append(stops.start() + length)
        # White space must follow, unlike after the point in 3.5 or imdb.com. Chinese and Japanese have none.
        if text[stops.end() : stops.end() + 1].isspace() or stops[0][0] in _UNSPACED_STOPS:
            ends.append(stops.end())
    return [end for end in ends if end < len(text) and not _ends_abbreviation(text, end)]


def _length_before_ellipsis(stops: str) -> int:
    """If `stops` ends a sentence and then trails off in three dots or more, the length of the first part; or else 0."""
    before_dots = stops.rstrip(".")
    dots = len(stops) - len(before_dots)
    if before_dots.endswith(("!", "?")) and dots >= len(_ELLIPSIS):
        return len(before_dots)
    if dots > len(_ELLIPSIS):  # the first dot is the full stop
        return len(before_dots) + 1
    return 0


def _ends_abbreviation(text: str, end: int) -> bool:
    return bool(_ABBREVIATION.search(text, max(end - _LONGEST_ABBREVIATION, 0), end))
