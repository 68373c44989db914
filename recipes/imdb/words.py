"""The words by which the recipe's data and rewards tell what a sentence is about."""

import re

FILM_WORD = re.compile(
    r"\b(movie|film|acting|actor|actress|cast|plot|script|story|scene|director|character|performance|ending|dialogue"
    r"|sequel|comedy|cinema)s?\b"
)
FILM_ASPECT = re.compile(
    r"\b(?:(acting|actor|actress|actresse|cast|performance)|(plot|script|story|dialogue|writing)|(character)|(ending)"
    r"|(cinematography|photography|visual|effect|scene|scenery)|(music|score|soundtrack|song)|(director|direction))s?\b"
)
"""Each group is one aspect of a film, such as its acting or its music. A match's `lastindex` says which."""
CONCESSIONS = ("But", "Still,", "However,", "That said,", "Even so,", "Fortunately,")


def aspects_in(words: list[str]) -> set[int | None]:
    """The aspects of a film that `words` speak of, by their numbers in `FILM_ASPECT`."""
    return {match.lastindex for match in FILM_ASPECT.finditer(" ".join(words))}
