#!/usr/bin/env python3
"""Fails if the built Java API, C ABI or command line breaks what api/ records.

An addition to the C ABI or the command line fails too, until it is recorded. Run it after
`mvn -DskipTests package`. See docs/contributing.md.
"""

import argparse
import re
import sys
from pathlib import Path

import java_api
import surfaces
from surfaces import ROOT

BASELINE = ROOT / "api/baseline.jar"
BREAKS = "This breaks callers. See docs/contributing.md."
HEADING = "# Written by scripts/api/check.py --record. See docs/contributing.md.\n"


def check(record: bool) -> list[str]:
    version = re.findall(r"<version>(.*)</version>", (ROOT / "pom.xml").read_text())[0]
    library = ROOT / f"flashattn-presets/target/flashattn-{version}.jar"
    samples = ROOT / "samples/target/flashattn-samples.jar"
    for jar in (library, samples):
        if not jar.is_file():
            sys.exit(f"{jar} is missing; run mvn -DskipTests package first")
    if broken := java_api.breaks(BASELINE, library):
        return [*broken, BREAKS]
    built = {
        "c.txt": surfaces.c_abi(ROOT / "flashattn-cpp/include/flashattn.h"),
        "command-line.txt": surfaces.command_line(str(samples), "org.flashattn.samples.Main"),
    }
    return compare(ROOT / "api", built, record)


def compare(folder: Path, built: dict[str, set[str]], record: bool) -> list[str]:
    """Returns the faults. With `record`, it writes the additions unless something is broken."""
    broken, added = [], []
    for name, lines in built.items():
        text = (folder / name).read_text()
        recorded = {line for line in text.splitlines() if not line.startswith("#")}
        broken += [f"{name}: removed or changed: {line}" for line in in_order(recorded - lines)]
        added += [f"{name}: not recorded: {line}" for line in in_order(lines - recorded)]
    if broken:
        return [*broken, *added, BREAKS]
    if record:
        for name, lines in built.items():
            (folder / name).write_text(HEADING + "".join(f"{it}\n" for it in in_order(lines)))
    elif added:
        return [*added, "If these are meant to be public, run scripts/api/check.py --record."]
    return []


def in_order(lines: set[str]) -> list[str]:
    """By owner, and a struct's members by their offsets."""

    def key(line: str) -> tuple[str, int, str]:
        offset = re.search(r" at (\d+)$", line)
        return line.split(":")[0], int(offset[1]) if offset else -1, line

    return sorted(lines, key=key)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true", help="record additions, but no break")
    parser.add_argument("--baseline", metavar="COMMIT", help="only remake the Java baseline")
    arguments = parser.parse_args()
    if arguments.baseline:
        java_api.write_baseline(arguments.baseline, BASELINE)
        return 0
    faults = check(arguments.record)
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
