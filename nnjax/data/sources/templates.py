"""Globs and path templates, such as `clips/{label}_{speaker}_*.wav`, as regular expressions."""

import dataclasses
import fnmatch
import re
import unicodedata
from collections.abc import Collection, Sequence

from nnjax.errors import NnjaxError

_WILDCARD = re.compile(r"(\{[^{}]*\}|\*+|\?|\[!?\]?[^\]]*\])")
_FIELD = re.compile(r"\{([^\W\d]\w*)(:d)?\}")
_SUFFIX = re.compile(r"\.(\w+|\{\w+(,\w+)+\})$")


def has_wildcards(text: str) -> bool:
    return _WILDCARD.search(text) is not None


@dataclasses.dataclass(frozen=True)
class Template:
    """A pattern for the paths below some folder. One that matches a folder takes all its files.

    Attributes:
        parts: The pattern of each name in a path. With none, every path matches.
    """

    parts: tuple[str, ...] = ()

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for name, _ in _FIELD.findall("/".join(self.parts))))

    def may_enter(self, folder: Sequence[str]) -> bool:
        """Whether a folder, given as the names that lead to it, could hold a match."""
        parts = self.parts[: len(folder)]
        return "**" in parts or bool(_regex(parts).fullmatch(_composed("/".join(folder))))

    def match(self, paths: Sequence[str]) -> tuple[dict[str, dict[str, str]], list[str]]:
        """The fields of each path that matches, and the paths that match in more than one way.

        In those, a field that is a number in all other paths stays one, so `{label}_{take}` reads
        `sea_lion_7` as it reads `cat_7`. Otherwise the earlier fields are as short as they can be.
        """
        if not self.fields:
            regex = _regex(self.parts)
            return dict.fromkeys((p for p in paths if regex.fullmatch(_composed(p))), {}), []  # noqa: RUF024
        found, ambiguous = self._match(paths, ())
        clear = [found[path] for path in found.keys() - set(ambiguous)]
        numbers = [name for name in self.fields if all(own[name].isdecimal() for own in clear)]
        if not (ambiguous and clear and numbers):
            return found, ambiguous
        settled, left = self._match(ambiguous, numbers)
        return found | settled, [*left, *(path for path in ambiguous if path not in settled)]

    def _match(
        self, paths: Sequence[str], numbers: Collection[str]
    ) -> tuple[dict[str, dict[str, str]], list[str]]:
        shortest, longest = _regex(self.parts, numbers), _regex(self.parts, numbers, is_greedy=True)
        found, ambiguous = {}, []
        for path in paths:
            if match := shortest.fullmatch(composed := _composed(path)):
                found[path] = match.groupdict()
                other = longest.fullmatch(composed)
                if other and other.groupdict() != found[path]:
                    ambiguous.append(path)
        return found, ambiguous


def _regex(
    parts: Sequence[str], numbers: Collection[str] = (), is_greedy: bool = False
) -> re.Pattern[str]:
    seen: set[str] = set()

    def wildcard(text: str) -> str:
        if field := _FIELD.fullmatch(text):
            if (name := field[1]) in seen:
                return f"(?P={name})"
            seen.add(name)
            value = r"\d+" if field[2] or name in numbers else "[^/]+"
            return f"(?P<{name}>{value}{'' if is_greedy else '?'})"
        if text[0] == "{":
            if "," not in text:
                raise NnjaxError(f"{text} is not a field. Name one with a word, as in {{label}}.")
            return f"(?:{'|'.join(map(re.escape, text[1:-1].split(',')))})"
        if text[0] == "*":
            return "[^/]*"
        return "(?!/)" + fnmatch.translate(text)[:-2]  # without its anchor

    def name(part: str) -> str:
        pieces = enumerate(_WILDCARD.split(_composed(part)))
        return "".join(wildcard(piece) if i % 2 else re.escape(piece) for i, piece in pieces)

    *folders, last = parts or ("*",)
    pattern = "".join("(?:[^/]+/)*" if part == "**" else name(part) + "/" for part in folders)
    # Cameras and recorders write .JPG and .WAV.
    cut = suffix.start() if (suffix := _SUFFIX.search(last)) else len(last)
    return re.compile(f"{pattern}{name(last[:cut])}(?i:{name(last[cut:])})(?:/.+)?", re.DOTALL)


def _composed(text: str) -> str:
    """Spell accents in one way, since macOS stores them apart from their letters."""
    return unicodedata.normalize("NFC", text)
