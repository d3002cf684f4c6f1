#!/usr/bin/env python3
"""Checks that C++ sources include only their own layer and those under it.

It also refuses `using namespace` in headers, which would mix the layers' names.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent / "flashattn-cpp"

# Each folder, and those directly under it. "vendor" is whichever the build puts on the path.
LAYERS: dict[str, list[str]] = {
    "include": [],
    "vendor": [],
    "common": ["include"],
    "cpu": ["common"],
    "core": ["cpu"],
    "gpu/device": ["common", "vendor"],
    "gpu/math": ["gpu/device"],
    "gpu/dispatch": ["common"],
    "gpu/kernels": ["gpu/math", "gpu/dispatch"],
    "gpu/amd": ["gpu/kernels"],
    "gpu/nvidia": ["gpu/kernels"],
    "gpu/nvidia/sm80": ["gpu/nvidia"],
    "gpu/nvidia/sm90": ["gpu/nvidia"],
    "tests": ["core", "gpu/amd"],
}


def layer_of(path: str) -> str:
    folders = [folder for folder in LAYERS if path.startswith(folder + "/")]
    return max(folders, key=len, default="include" if path == "flashattn.h" else path)


def reaches(layer: str, other: str) -> bool:
    return layer == other or any(reaches(lower, other) for lower in LAYERS[layer])


def faults_in(file: Path) -> Iterator[str]:
    path = file.relative_to(ROOT).as_posix()
    text = file.read_text(encoding="utf-8")
    if layer_of(path) not in LAYERS:
        yield f"{path} lies in no layer of {Path(__file__).name}"
        return
    for included in re.findall(r'^#include "(.+)"', text, re.MULTILINE):
        if not reaches(layer_of(path), layer_of(included)):
            yield f"{path} includes {included}, which is not under it"
    if file.suffix in (".h", ".cuh") and re.search(r"^\s*using namespace ", text, re.MULTILINE):
        yield f"{path} is a header with a using-directive"


def main() -> None:
    folders = [folder for folder in ROOT.iterdir() if folder.is_dir() and folder.name != "target"]
    files = [file for folder in folders for file in sorted(folder.rglob("*"))]
    sources = [file for file in files if file.suffix in (".h", ".cuh", ".cpp", ".cu")]
    sys.exit("\n".join(fault for file in sources for fault in faults_in(file)) or None)


if __name__ == "__main__":
    main()
