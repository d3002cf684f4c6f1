"""Reads rows.txt, the list of rows that `bench` reads too."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

ROWS_FILE = Path(__file__).with_name("rows.txt")
LINE = re.compile(
    r"\S+ *\| *(?P<name>[^|()]+?) *(?:\((?P<more>[^|()]+)\))? *\|"
    r" *(?:(?P<sign>[=~]) (?P<stand_in>[^|]+)|(?P<peers>[^|]*))"
)


@dataclass(frozen=True)
class Line:
    """A row, and either the peers that run it or the row whose figures stand in for it."""

    name: str
    more: str
    peers: list[str]
    stand_in: str | None
    at_same_rate: bool  # Whether the stand-in's time is scaled to this row's work.

    def require_peers(self, *able: str) -> None:
        if not set(self.peers) <= set(able):
            raise ValueError(f"its peers are {self.peers}; expected some of {list(able)}")


class Words:
    """A row's words. Each is taken once, so that one that nothing understands is noticed."""

    def __init__(self, line: Line) -> None:
        self.left = f"{line.name} {line.more}".split()

    def find(self, pattern: str) -> re.Match[str] | None:
        """Takes the first word that matches, if there is one."""
        for word in self.left:
            if match := re.fullmatch(pattern, word):
                self.left.remove(word)
                return match
        return None

    def take(self, pattern: str) -> re.Match[str]:
        if match := self.find(pattern):
            return match
        raise ValueError(f"it lacks a word of the form '{pattern}'")

    def number(self, prefix: str) -> int:
        return int(self.take(rf"{prefix}(\d+)")[1])

    def finish(self) -> None:
        if self.left:
            raise ValueError(f"the peers do not take '{self.left[0]}'")


def expand(text: str) -> list[str]:
    """Returns a line for each combination of its choices."""
    choice = re.search(r"\{([^{}]*)}", text)
    if not choice:
        return [text]
    return [
        line
        for one in choice[1].split(",")
        for line in expand(text[: choice.start()] + one + text[choice.end() :])
    ]


def read_lines() -> dict[str, Line]:
    """Returns the rows by name, in the file's order."""
    lines = {}
    texts = map(str.strip, ROWS_FILE.read_text().splitlines())
    for text in chain.from_iterable(map(expand, texts)):
        if text and not text.startswith("#"):
            match = LINE.fullmatch(text)
            if not match:
                raise ValueError(f"{ROWS_FILE} has '{text}'; expected GROUP | NAME (MORE) | PEERS")
            name, more, sign, stand_in, peers = match.groups()
            lines[name] = Line(name, more or "", (peers or "").split(), stand_in, sign == "~")
    for line in lines.values():
        if line.stand_in and not (line.stand_in in lines and lines[line.stand_in].peers):
            raise ValueError(f"{ROWS_FILE}: no peer runs '{line.stand_in}', for '{line.name}'")
    return lines
