#!/usr/bin/env python3
"""Compares the built Java API, C ABI and command line with their record in api/.

Fails if a recorded line is gone, which is a break, or if a new one is not recorded. Run it after
`mvn -DskipTests package`. See docs/compatibility.md.
"""

import argparse
import re
import sys
from pathlib import Path

import surfaces

ROOT = Path(__file__).resolve().parents[2]
HEADING = "# Written by scripts/api/check.py --record. See docs/compatibility.md.\n"


def built_surfaces() -> dict[str, set[str]]:
    """The lines that each file of the record should have."""
    version = re.findall(r"<version>(.*)</version>", (ROOT / "pom.xml").read_text())[0]
    library = ROOT / f"flashattn-presets/target/flashattn-{version}.jar"
    samples = ROOT / "samples/target/flashattn-samples.jar"
    for jar in (library, samples):
        if not jar.is_file():
            sys.exit(f"{jar} is missing; run mvn -DskipTests package first")
    java = surfaces.java_api(library)
    peers = {line for line in java if re.match(r"org\.flashattn\.(peer|presets)\.", line)}
    return {
        "java.txt": (java - peers) | surfaces.java_module(library),
        "peers.txt": peers,
        "c.txt": surfaces.c_abi(ROOT / "flashattn-cpp/include/flashattn.h"),
        "command-line.txt": surfaces.command_line(str(samples), "org.flashattn.samples.Main"),
    }


def compare(folder: Path, built: dict[str, set[str]], record: bool) -> list[str]:
    """Returns the faults. With `record`, it writes the additions unless something is broken."""
    broken, added = [], []
    for name, lines in built.items():
        text = (folder / name).read_text()
        recorded = {line for line in text.splitlines() if not line.startswith("#")}
        broken += [f"{name}: removed or changed: {line}" for line in in_order(recorded - lines)]
        added += [f"{name}: not recorded: {line}" for line in in_order(lines - recorded)]
    if broken:
        return [*broken, *added, "This breaks callers. See docs/compatibility.md."]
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
    record = parser.parse_args().record
    faults = compare(ROOT / "api", built_surfaces(), record)
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
