"""Compares a jar's Java API with that of a baseline jar, and makes that baseline from a commit."""

import functools
import re
import subprocess
import tempfile
import zipfile
from pathlib import Path

from surfaces import ROOT, jdk_tool, run

# The module exports nothing under this package.
INTERNAL = "org.flashattn.internal"


@functools.cache
def class_path() -> str:
    """japicmp, and the libraries that the library is compiled against."""
    file = ROOT / "target/api-class-path.txt"
    goal = ["dependency:build-classpath", f"-Dmdep.outputFile={file}"]
    subprocess.run(["mvn", "-q", "-B", "-N", "-Papi-check", *goal], cwd=ROOT, check=True)
    return file.read_text()


def breaks(old: Path, new: Path) -> list[str]:
    """The changes that break callers, in source or in binary."""
    gone = sorted(beyond_japicmp(old) - beyond_japicmp(new))
    return [*japicmp(old, new), *(f"removed or changed: {line}" for line in gone)]


def japicmp(old: Path, new: Path) -> list[str]:
    command = [jdk_tool("java"), "-cp", class_path(), "japicmp.JApiCmp", "--only-modified"]
    command += ["--error-on-binary-incompatibility", "--error-on-source-incompatibility"]
    command += ["--exclude", INTERNAL]
    result = subprocess.run([*command, "-o", old, "-n", new], capture_output=True, text=True)
    return [f"japicmp: {result.stderr.strip()}"] if result.returncode else []


def beyond_japicmp(jar: Path) -> set[str]:
    """What japicmp does not compare: the module, and the values of constants."""
    module = run(jdk_tool("jar"), "--describe-module", "--file", jar, "--release", "17")
    names = re.findall(r"^([\w.]+)(?:@\S+)? .*module-info\.class", module, re.MULTILINE)
    given = re.findall(r"^(?:exports \S+|requires .*\btransitive\b.*)$", module, re.MULTILINE)
    lines = {f"module {name}: {line}" for name in names for line in given}

    with zipfile.ZipFile(jar) as archive:
        # Names with a dash are not those of types: module-info, package-info and META-INF.
        types = [name[:-6] for name in archive.namelist() if re.fullmatch(r"[^-]+\.class", name)]
    listing = run(jdk_tool("javap"), "-protected", "-constants", "-cp", jar, *types)
    public = r"^public .*?(?:class|interface) ([\w.$]+).*\n((?:  .*\n)*)"
    for name, members in re.findall(public, listing, re.MULTILINE):
        lines |= {f"{name}: {constant}" for constant in re.findall(r"\w+ = .*", members)}
    return {line for line in lines if not line.startswith(INTERNAL)}


def write_baseline(commit: str, jar: Path) -> None:
    """Compiles the library as a commit has it. One JDK always gives the same bytes."""
    git = ["git", "-C", str(ROOT)]
    folders = [f"flashattn-presets/src/{name}" for name in ("gen/java", "main/java", "main/module")]
    with tempfile.TemporaryDirectory() as folder:
        run(*git, "archive", "-o", f"{folder}/sources.zip", commit, *folders)
        with zipfile.ZipFile(f"{folder}/sources.zip") as archive:
            archive.extractall(folder)
        libraries = filter(re.compile("/(bytedeco|gson)/").search, class_path().split(":"))
        build(Path(folder), jar, "--module-path", ":".join(libraries))
    with zipfile.ZipFile(jar, "a") as archive:
        archive.comment = run(*git, "rev-parse", f"{commit}^{{commit}}").strip().encode()


def build(folder: Path, jar: Path, *options: str) -> None:
    """Compiles all Java sources under a folder into a jar without timestamps."""
    classes = folder / "classes"
    flags = ["--release", "17", "-encoding", "UTF-8", "-g:none", "-nowarn", *options]
    run(jdk_tool("javac"), *flags, "-d", classes, *sorted(folder.rglob("*.java")))
    with zipfile.ZipFile(jar, "w") as archive:
        for file in sorted(classes.rglob("*.class")):
            entry = zipfile.ZipInfo(file.relative_to(classes).as_posix())
            archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED)
