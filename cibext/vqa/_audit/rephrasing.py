"""Three other ways to put an English question, by rules that keep its answer."""

import re

_ENGLISH = re.compile(
    r"\b(what|which|where|who|whose|why|how|when|the|this|these|there|does|are|is it)\b", re.IGNORECASE
)
_SYNONYMS = {
    **{"this image": "this picture", "the image": "the picture", "this picture": "this image"},
    **{"the picture": "the image", "this photo": "this picture", "the photo": "the picture"},
    **{"what kind of": "what type of", "what type of": "what kind of", "what sort of": "what kind of"},
    **{"what is": "what's", "what's": "what is", "where is": "where's", "who is": "who's"},
    **{"color": "colour", "colour": "color", "shown": "pictured", "pictured": "shown", "seen": "visible"},
    **{"visible": "seen", "is there": "do you see", "are there any": "do you see any", "large": "big", "big": "large"},
    **{"next to": "beside", "in what": "in which", "in which": "in what", "person": "individual"},
}
# Some hold only as a question's first words: "how much water is there" is not "how much water do you see ...".
_FIRST = ("is there", "are there any", "what is", "where is", "who is")
_KNOWN = re.compile(
    "|".join(("^" if words in _FIRST else r"\b") + re.escape(words) + r"\b" for words in _SYNONYMS), re.IGNORECASE
)
_PLACE = re.compile(r"\s+(in (?:this|the) (?:image|picture|photo))(?=\s*\??$)", re.IGNORECASE)


def rephrasings(question: str) -> list[str]:
    """With synonyms, as a request, and with the picture named first. Another language's question stays as it is."""
    if not _ENGLISH.search(question := question.strip()):
        return [question] * 3
    capital = question[0].isupper()
    body = question[0].lower() + question[1:] if question[1:2].islower() else question
    swapped = _KNOWN.sub(lambda found: _SYNONYMS.get(found[0].lower(), found[0]), body)
    place = _PLACE.search(body)
    forms = (
        swapped if swapped != body else f"{body.rstrip('?. ')}, do you think?",
        f"please tell me, {body}",
        f"{place[1]}, {_PLACE.sub('', body)}" if place else f"looking at the picture, {body}",
    )
    return [form[0].upper() + form[1:] if capital else form for form in forms]
