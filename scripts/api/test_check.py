#!/usr/bin/env python3
"""Makes each kind of break, and of compatible change, and sees what check.py says of it."""

import tempfile
import unittest
from pathlib import Path

import check
import java_api
import surfaces

JAVA = """
package api;
public final class NAME {
  public static final int LIMIT = 1;
  public enum Kind { A, B }
  public static class Open { protected void hook() {} }
  static class Hidden { public static final int SECRET = 1; }
  public java.util.List<String> list(int count) { return null; }
  public void run() {}
  void internal() {}
}"""

MODULE = "module library { requires transitive java.sql; exports api; }"

COMMANDS = """
import picocli.CommandLine.*;
@Command(name = "NAME", subcommands = {NAME.Demo.class})
class NAME {
  enum Type { FP16, BF16 }
  @Command(name = "demo") static class Demo {
    @Option(names = "--tokens", description = "The length.") int tokens;
    @Option(names = "--cache") Type cache;
  }
}"""

# For each verdict, pairs of old and new text.
Edits = dict[str, list[tuple[str, str]]]

JAVA_EDITS: Edits = {
    "break": [
        ("public void run() {}", ""),
        ("public void run", "void run"),
        ("public void run", "public static void run"),
        ("run() {}", "run() throws Exception {}"),
        ("int count", "long count"),
        ("List<String>", "List<Object>"),
        ("LIMIT = 1", "LIMIT = 2"),
        ("A, B", "A"),
        ("static class Open", "static final class Open"),
        ("protected void hook() {}", ""),
        ("public final class", "final class"),
    ],
    "addition": [("A, B", "A, B, C"), ("void internal", "public void internal")],
    "same": [("int count", "int size"), ("void internal() {}", ""), ("SECRET = 1", "SECRET = 2")],
}

C_EDITS: Edits = {
    "break": [
        ("FLASHATTN_API int32_t flashattn_cpu_threads(void);", ""),
        ("set_threads(int32_t threads", "set_threads(int64_t threads"),
        ("FLASHATTN_SOFTCAP = 32", "FLASHATTN_SOFTCAP = 33"),
        ("FLASHATTN_MAX_RANK = 8", "FLASHATTN_MAX_RANK = 9"),
        ("double softcap;", "int64_t softcap;"),
        ("double softcap;", "double softcap; double more;"),
        ("} flashattn_tensor;", "int64_t more; } flashattn_tensor;"),
        (
            "int64_t window_left;\n  int64_t window_right;",
            "int64_t window_right; int64_t window_left;",
        ),
    ],
    "addition": [
        ("} flashattn_plan;", "uint64_t more; } flashattn_plan;"),
        ("FLASHATTN_OK = 0,", "FLASHATTN_OK = 0, FLASHATTN_MORE = 7,"),
    ],
    "same": [("set_threads(int32_t threads", "set_threads(int32_t count")],
}

COMMAND_EDITS: Edits = {
    "break": [
        ('name = "demo"', 'name = "show"'),
        ('"--tokens"', '"--length"'),
        ("int tokens", "boolean tokens"),
        ("FP16, BF16", "BF16"),
        ("Type cache;", 'Type cache; @Option(names = "--out", required = true) String out;'),
    ],
    "addition": [
        ("Type cache;", 'Type cache; @Option(names = "--out") String out;'),
        ("FP16, BF16", "FP16, BF16, FP32"),
    ],
    "same": [("The length.", "How many.")],
}


class CheckTest(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def test_java(self) -> None:
        """All edits go into one jar, each in a class of its own."""
        _, *edited = versions(JAVA, JAVA_EDITS)
        old = self.jar("old", [JAVA] * len(edited), MODULE)
        report = "\n".join(java_api.breaks(old, self.jar("new", edited, MODULE)))
        for index, (verdict, edit) in enumerate(cases(JAVA_EDITS)):
            with self.subTest(edit):
                self.assertEqual(name_of(index) in report, verdict == "break", report)

    def test_module(self) -> None:
        old = self.jar("old", [JAVA], MODULE)
        self.assertEqual(java_api.breaks(old, old), [])
        for word, other in [("library", "renamed"), ("transitive", ""), ("exports", "opens")]:
            with self.subTest(word):
                new = self.jar(word, [JAVA], MODULE.replace(word, other))
                self.assertTrue(java_api.breaks(old, new))

    def test_c(self) -> None:
        source = (surfaces.ROOT / "flashattn-cpp/include/flashattn.h").read_text()
        header = self.folder / "flashattn.h"
        listings = []
        for version in versions(source, C_EDITS):
            header.write_text(version)
            listings.append(surfaces.c_abi(header))
        self.judge(C_EDITS, listings)

    def test_command_line(self) -> None:
        sources = versions(COMMANDS, COMMAND_EDITS)
        classes = ", ".join(f"{name_of(i)}.class" for i in range(len(sources)))
        parent = f'@picocli.CommandLine.Command(name = "all", subcommands = {{{classes}}})'
        samples = surfaces.ROOT / "samples/target/flashattn-samples.jar"
        jar = self.jar("commands", [*sources, f"{parent} class NAME {{}}"], "", "-cp", str(samples))
        lines = surfaces.command_line(f"{jar}:{samples}", name_of(len(sources)))
        self.judge(COMMAND_EDITS, by_version(lines, COMMAND_EDITS))

    def jar(self, name: str, sources: list[str], module: str, *options: str) -> Path:
        """Compiles all versions at once, each under its own name."""
        folder = self.folder / name
        folder.mkdir()
        for index, source in enumerate(sources):
            (folder / f"{name_of(index)}.java").write_text(source.replace("NAME", name_of(index)))
        if module:
            (folder / "module-info.java").write_text(module)
        java_api.build(folder, folder / "versions.jar", *options)
        return folder / "versions.jar"

    def judge(self, edits: Edits, listings: list[set[str]]) -> None:
        """`listings` has the lines of each of the `versions`."""
        original, *edited = listings
        for (verdict, edit), lines in zip(cases(edits), edited, strict=True):
            with self.subTest(edit):
                (self.folder / "record.txt").write_text("\n".join(original))
                # Whether it passes as it is, when asked to record, and after that.
                passes = [
                    not check.compare(self.folder, {"record.txt": lines}, record)
                    for record in (False, True, False)
                ]
                self.assertEqual(passes, [verdict == "same", *2 * [verdict != "break"]])


def cases(edits: Edits) -> list[tuple[str, tuple[str, str]]]:
    return [(verdict, edit) for verdict, pairs in edits.items() for edit in pairs]


def versions(source: str, edits: Edits) -> list[str]:
    """The source as it is, and then with each edit."""
    pairs = [pair for _, pair in cases(edits)]
    if missing := [old for old, _ in pairs if old not in source]:
        raise ValueError(f"there is nothing to edit for {missing}")
    return [source, *(source.replace(old, new, 1) for old, new in pairs)]


def name_of(version: int) -> str:
    return f"Version{version:02}"


def by_version(lines: set[str], edits: Edits) -> list[set[str]]:
    names = map(name_of, range(1 + len(cases(edits))))
    return [{line.replace(name, "NAME") for line in lines if name in line} for name in names]


if __name__ == "__main__":
    unittest.main()
