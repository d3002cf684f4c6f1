#!/usr/bin/env python3
"""Gathers the jars of several builds into a signed bundle for Maven Central. Uploads nothing.

The Java jars come from this checkout, after `mvn -Prelease package`, and the native jars from the
folders. The key must be in GnuPG's keyring, and its passphrase, if any, in GPG_PASSPHRASE.
"""

import argparse
import copy
import hashlib
import os
import subprocess
import sys
import tempfile
import xml.etree.ElementTree as xml
import zipfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CLASSIFIERS = (ROOT / "scripts/classifiers.txt").read_text().split()
FOLDERS = {
    "flashattn": ROOT / "flashattn-presets",
    "flashattn-platform": ROOT / "flashattn-platform",
    "flashattn-platform-cpu": ROOT / "flashattn-platform-cpu",
    "flashattn-pytorch": ROOT / "integrations/pytorch",
    "flashattn-distributed": ROOT / "integrations/distributed",
}
# Those that have only dependencies.
PLATFORM_ARTIFACTS = ["flashattn-platform", "flashattn-platform-cpu"]
NAMESPACE = "http://maven.apache.org/POM/4.0.0"


class ReleaseError(Exception):
    """Something that the bundle needs is missing or wrong."""


def read_pom(folder: Path) -> xml.Element:
    project = xml.parse(folder / "pom.xml").getroot()
    for element in project.iter():
        element.tag = element.tag.removeprefix(f"{{{NAMESPACE}}}")
    return project


PARENT = read_pom(ROOT)
VERSION = PARENT.findtext("version", "")


def add(parent: xml.Element, tag: str, text: str | None = None) -> xml.Element:
    child = xml.SubElement(parent, tag)
    child.text = text
    return child


def published_pom(artifact: str, options: argparse.Namespace) -> str:
    """Says only what a user's build needs and what Central requires, and has no parent."""
    source = read_pom(FOLDERS[artifact])
    pom = xml.Element("project", xmlns=NAMESPACE)
    for tag in ("modelVersion", "groupId", "artifactId", "version", "name", "description"):
        add(pom, tag, source.findtext(tag) or PARENT.findtext(tag))
    add(pom, "url", options.url)
    pom.extend(copy.deepcopy(PARENT.findall("licenses")))
    add(add(add(pom, "developers"), "developer"), "name", options.developer)
    scm = add(pom, "scm")
    add(scm, "connection", f"scm:git:{options.scm_url}")
    add(scm, "developerConnection", f"scm:git:{options.scm_url}")
    add(scm, "url", options.url)

    add(pom, "dependencies").extend(
        dependency
        for dependency in source.findall("dependencies/dependency")
        if dependency.findtext("scope") not in ("test", "provided")
    )
    if artifact in PLATFORM_ARTIFACTS:
        pom.extend(source.findall("properties") + source.findall("profiles"))

    xml.indent(pom)
    text = xml.tostring(pom, encoding="unicode").replace("${project.version}", VERSION)
    # Backwards, since a property may use an earlier one.
    for inherited in reversed(PARENT.findall("properties/*")):
        text = text.replace(f"${{{inherited.tag}}}", inherited.text or "")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'


def has_libraries(jar: Path, classifier: str) -> bool:
    with zipfile.ZipFile(jar) as content:
        return any(
            entry.filename.startswith(f"org/flashattn/peer/{classifier}/") and not entry.is_dir()
            for entry in content.infolist()
        )


def built(artifact: str, suffix: str = "") -> Path:
    jar = FOLDERS[artifact] / f"target/{artifact}-{VERSION}{suffix}.jar"
    if not jar.is_file():
        raise ReleaseError(f"{jar} does not exist; run `mvn -Prelease package` first")
    return jar


def native_jars(options: argparse.Namespace) -> Iterator[Path]:
    missing = []
    for classifier in CLASSIFIERS:
        name = f"flashattn-{VERSION}-{classifier}.jar"
        found = (jar for folder in options.folders for jar in sorted(folder.rglob(name)))
        if jar := next((jar for jar in found if has_libraries(jar, classifier)), None):
            print(f"{classifier}: {jar}")
            yield jar
        elif options.trial:
            print(f"{classifier}: not in the folders, so as this checkout made it")
            yield built("flashattn", f"-{classifier}")
        else:
            missing.append(classifier)
    if missing:
        raise ReleaseError(f"no jar of {VERSION} has the libraries of {', '.join(missing)}")


def write_artifact(artifact: str, folder: Path, options: argparse.Namespace) -> None:
    folder.mkdir(parents=True)
    name = f"{artifact}-{VERSION}"
    (folder / f"{name}.pom").write_text(published_pom(artifact, options), encoding="utf-8")
    jars = [built(artifact)]
    if artifact == "flashattn":
        jars += native_jars(options)
    if artifact not in PLATFORM_ARTIFACTS:
        jars += [built(artifact, "-sources"), built(artifact, "-javadoc")]
    else:
        # Central wants these two even of a jar with no classes.
        with zipfile.ZipFile(folder / f"{name}-sources.jar", "w") as sources:
            sources.write(FOLDERS[artifact] / "src/main/java/module-info.java", "module-info.java")
        with zipfile.ZipFile(folder / f"{name}-javadoc.jar", "w") as javadoc:
            javadoc.writestr("README.txt", "The API is documented in org.flashattn:flashattn.\n")
    for jar in jars:
        (folder / jar.name).write_bytes(jar.read_bytes())


def seal(file: Path, key: str) -> None:
    """Writes the file's checksums and its signature beside it."""
    for algorithm in ("md5", "sha1", "sha256"):
        digest = hashlib.new(algorithm, file.read_bytes(), usedforsecurity=False)
        Path(f"{file}.{algorithm}").write_text(digest.hexdigest())
    passphrase = ["--pinentry-mode", "loopback", "--passphrase-fd", "0"]
    gpg = subprocess.run(
        ["gpg", "--batch", *passphrase, "--local-user", key, "--armor", "--detach-sign", str(file)],
        input=os.environ.get("GPG_PASSPHRASE", ""),
        capture_output=True,
        text=True,
        check=False,
    )
    if gpg.returncode != 0:
        raise ReleaseError(f"cannot sign with the key {key}:\n{gpg.stderr.strip()}")


def write_bundle(options: argparse.Namespace) -> None:
    for folder in options.folders:
        if not folder.is_dir():
            raise ReleaseError(f"{folder} is not a folder")
    with tempfile.TemporaryDirectory() as temporary:
        repository = Path(temporary)
        for artifact in FOLDERS:
            write_artifact(artifact, repository / "org/flashattn" / artifact / VERSION, options)
        if VERSION.endswith("-SNAPSHOT") and not options.trial:
            raise ReleaseError(f"the version is {VERSION}; expected a release's, or --trial")
        for file in files_in(repository):
            seal(file, options.key)
        options.output.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(options.output, "w") as bundle:
            for file in files_in(repository):
                bundle.write(file, file.relative_to(repository))


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def nonblank(value: str) -> str:
    """A workflow passes a variable that is not set as an empty string."""
    if not value.strip():
        raise argparse.ArgumentTypeError("is empty")
    return value


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folders",
        metavar="FOLDER",
        nargs="+",
        type=Path,
        help="searched at any depth; of each classifier, the first jar with libraries is taken",
    )
    for flag, meaning in (
        ("--url", "the project's home page"),
        ("--scm-url", "where git clones it from"),
        ("--developer", "the person or group that publishes it"),
        ("--key", "the signing key, as GnuPG names it"),
    ):
        parser.add_argument(flag, required=True, type=nonblank, help=meaning)
    parser.add_argument("--output", type=Path, default=ROOT / "target/flashattn-bundle.zip")
    parser.add_argument(
        "--trial", action="store_true", help="accept a snapshot, and classifiers with no libraries"
    )
    options = parser.parse_args()
    try:
        write_bundle(options)
    except (ReleaseError, OSError, zipfile.BadZipFile) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    print(f"Wrote {options.output}" + (", a trial that is not for upload" if options.trial else ""))
    return 0


if __name__ == "__main__":
    sys.exit(main())
