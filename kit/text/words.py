"""Reports as the words that the report decoders write and the text metrics count."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

PADDING, START, END, UNKNOWN = range(4)
NEVER_WRITTEN = [PADDING, START, UNKNOWN]
STOP, COMMA = ".", ","

_SPECIAL = ("<padding>", "<start>", "<end>", "<unknown>")
_CONTRACTIONS = {
    "won't": "will not",
    "can't": "can not",
    "n't": " not",
    "'re": " are",
    "'ll": " will",
    "'ve": " have",
    "'m": " am",
    "'d": " would",
    "it's": "it is",
    "there's": "there is",
    "'s": "",
}
_CONTRACTION = re.compile(rf"(?:{'|'.join(_CONTRACTIONS)})\b")
# Redactions, the numbers of a list, and other numbers with any letters that they touch.
_REMOVED = re.compile(r"x{4,}|_+|(?:^|(?<=[.:]\s))\s*\d\.(?=\s)|\b[a-z]*\d(?:[\w]|[.,]\d)*", re.M)
_WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*|[.,]")


def clean(text: str) -> list[str]:
    """Lower-case words, commas and full stops, without contractions, redactions or numbers."""
    text = text.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").replace(";", STOP)
    text = _REMOVED.sub(" ", _CONTRACTION.sub(lambda match: _CONTRACTIONS[match[0]], text))
    words: list[str] = []
    for word in (*_WORD.findall(text), STOP):
        if word == STOP and words[-1:] == [COMMA]:
            words.pop()
        if word not in (STOP, COMMA) or (words and words[-1] not in (STOP, COMMA)):
            words.append(word)
    return words


def as_prose(words: Sequence[str]) -> str:
    text = re.sub(r" ([.,])", r"\1", " ".join(words))
    return re.sub(r"(?:^|(?<=\. ))\w", lambda letter: letter[0].upper(), text)


class Vocabulary:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self.ids = {word: at for at, word in enumerate(words)}

    @classmethod
    def of_patients(cls, texts: Iterable[Iterable[str]], least: int, limit: int) -> "Vocabulary":
        """The commonest words. `texts` has an item a patient.

        A word must be said of `least` patients, which keeps their names out of a bundle.
        """
        counts = Counter(word for words in texts for word in sorted(set(words)))
        common = [word for word, count in counts.most_common() if count >= least]
        return cls([*_SPECIAL, *common][:limit])

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, words: Iterable[str]) -> list[int]:
        return [START, *(self.ids.get(word, UNKNOWN) for word in words), END]

    def decode(self, ids: Iterable[int]) -> list[str]:
        return [self.words[at] for at in ids if at >= len(_SPECIAL)]
