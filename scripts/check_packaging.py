#!/usr/bin/env python3
"""Uses a trial release as other projects would, after `mvn -Prelease package` on Linux x86-64.

It signs a bundle with a throw-away key, builds scripts/consumer against that as a file repository,
and runs the result in every way that programs are deployed. If the ROCm plug-in was built, each run
also extracts that, and computes on the emulator. The arguments are unittest's.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
import xml.etree.ElementTree as xml
import zipfile
from functools import cache
from pathlib import Path

from release_bundle import (
    CLASSIFIERS,
    FOLDERS,
    NAMESPACE,
    PLATFORM_ARTIFACTS,
    ROOT,
    VERSION,
    files_in,
)

TEMPORARY = tempfile.TemporaryDirectory()
WORK = Path(TEMPORARY.name)
BUILT = ROOT / "flashattn-presets/target"
INSTALL = ROOT / "flashattn-cpp/target/install"
EMULATOR = INSTALL / "emulator/libflashattn_emulator.so"
SYSTEMS = [classifier for classifier in CLASSIFIERS if classifier.count("-") == 1]
KEY = "trial@example.invalid"
ENVIRONMENT = os.environ | {
    "GNUPGHOME": str(WORK / "gnupg"),
    "GPG_PASSPHRASE": "thrown away",
    "GRADLE_USER_HOME": str(WORK / "gradle"),
    "FLASHATTN_HIP_LIBRARY": str(EMULATOR),
    "MAVEN_OPTS": os.environ.get("MAVEN_OPTS", "") + " -XX:TieredStopAtLevel=1",
}


def run(*command: str | Path, cwd: Path = WORK, succeeds: bool = True) -> str:
    result = subprocess.run(
        command, cwd=cwd, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    output = result.stdout.decode(errors="replace")
    if (result.returncode == 0) != succeeds:
        raise AssertionError(f"{command} ended with {result.returncode}:\n{output}")
    return output


def needs(program: str) -> str:
    if path := shutil.which(program):
        return path
    raise unittest.SkipTest(f"{program} is not on the PATH")


def setUpModule() -> None:
    (WORK / "gnupg").mkdir(mode=0o700)
    unittest.addModuleCleanup(TEMPORARY.cleanup)
    unittest.addModuleCleanup(run, "gpgconf", "--kill", "gpg-agent")
    # Stretching a passphrase takes most of the time of a signature.
    (WORK / "gnupg/gpg-agent.conf").write_text("s2k-count 65536\n")
    passphrase = ["--pinentry-mode", "loopback", "--passphrase", ENVIRONMENT["GPG_PASSPHRASE"]]
    run("gpg", "--batch", *passphrase, "--quick-generate-key", KEY, "ed25519")


def bundle(output: Path, *arguments: str | Path, key: str = KEY, succeeds: bool = True) -> str:
    about = ["--url", "https://example.invalid", "--scm-url", "https://example.invalid/a.git"]
    about += ["--developer", "Trial & error", "--key", key, "--output", str(output)]
    script = ROOT / "scripts/release_bundle.py"
    return run(sys.executable, script, *about, *arguments, succeeds=succeeds)


@cache
def repository() -> Path:
    bundle(WORK / "bundle.zip", "--trial", BUILT)
    shutil.unpack_archive(WORK / "bundle.zip", WORK / "repository")
    return WORK / "repository"


@cache
def stand_ins() -> Path:
    """A folder like that of a build that made every classifier."""
    folder = Path(tempfile.mkdtemp(dir=WORK))
    for classifier in CLASSIFIERS:
        with zipfile.ZipFile(folder / f"flashattn-{VERSION}-{classifier}.jar", "w") as jar:
            jar.writestr(f"org/flashattn/peer/{classifier}/library", "a stand-in")
    return folder


def new_project() -> Path:
    return shutil.copytree(ROOT / "scripts/consumer", Path(tempfile.mkdtemp(dir=WORK)) / "app")


def maven(project: Path, *arguments: str, artifact: str = "flashattn-platform") -> str:
    """Starts from a local repository with nothing of flashattn's or JavaCPP's."""
    for group in ("org/flashattn", "org/bytedeco"):
        shutil.rmtree(WORK / "local" / group, ignore_errors=True)
    options = [f"-Dmaven.repo.local={WORK / 'local'}", f"-Dflashattn.artifact={artifact}"]
    options += [f"-Dflashattn.{setting}" for setting in coordinates()]
    return run("mvn", "-B", "-q", *options, *arguments, cwd=project)


def coordinates() -> list[str]:
    return [f"repository={repository().as_uri()}", f"version={VERSION}"]


@cache
def application() -> Path:
    """Has app.jar, its dependencies in dependency/, app-shaded.jar and app-boot.jar."""
    project = new_project()
    goals = ["compiler:compile", "jar:jar", "dependency:copy-dependencies"]
    maven(project, *goals, "shade:shade", "spring-boot:repackage")
    return project / "target"


def class_path() -> list[str]:
    return ["-cp", f"{application()}/app.jar:{application()}/dependency/*", "com.example.App"]


def modules() -> str:
    return f"--module-path={application()}/app.jar:{application()}/dependency"


def module_path() -> list[str]:
    return [modules(), "-m", "com.example/com.example.App"]


def java(*arguments: str | Path, launcher: tuple[str | Path, ...] = ("java",)) -> str:
    return run(*launcher, empty_cache(), *arguments)


def empty_cache() -> str:
    return f"-Dorg.bytedeco.javacpp.cachedir={tempfile.mkdtemp(dir=WORK)}"


def jdk_25() -> Path:
    named = [Path(os.environ["JDK25_HOME"])] if "JDK25_HOME" in os.environ else []
    for home in named + sorted(Path("/usr/lib/jvm").glob("*-25-*")):
        return home
    raise unittest.SkipTest("there is no JDK 25 in /usr/lib/jvm; set JDK25_HOME")


def classifiers_in(folder: Path, artifact: str) -> list[str]:
    pattern = re.compile(rf"{artifact}-[\d.]+(?:-SNAPSHOT)?-((?!SNAPSHOT).+)\.jar")
    return sorted(match[1] for jar in files_in(folder) if (match := pattern.fullmatch(jar.name)))


class Case(unittest.TestCase):
    def assert_works(self, output: str) -> None:
        self.assertIn("CPU: [2.0, 2.0]", output)
        if EMULATOR.exists():
            self.assertIn("ROCM: [2.0, 2.0]", output)


class Bundle(Case):
    def test_has_every_jar_with_a_valid_signature(self) -> None:
        for artifact in FOLDERS:
            endings = [".pom", ".jar", "-sources.jar", "-javadoc.jar"]
            if artifact == "flashattn":
                endings += [f"-{classifier}.jar" for classifier in CLASSIFIERS]
            for ending in endings:
                file = f"org/flashattn/{artifact}/{VERSION}/{artifact}-{VERSION}{ending}"
                run("gpg", "--verify", f"{file}.asc", file, cwd=repository())
                for algorithm in ("md5", "sha1"):
                    digest = run(f"{algorithm}sum", file, cwd=repository()).split()[0]
                    self.assertEqual((repository() / f"{file}.{algorithm}").read_text(), digest)

    def test_poms_have_what_central_requires(self) -> None:
        required = ["groupId", "artifactId", "version", "name", "description", "url"]
        required += ["licenses/license/name", "developers/developer/name", "scm/connection"]
        poms = list(repository().rglob("*.pom"))
        self.assertEqual(len(poms), len(FOLDERS))
        for pom in poms:
            for path in required:
                self.assertTrue(xml.parse(pom).findtext(path, namespaces={"": NAMESPACE}), path)

    def test_takes_a_classifier_from_the_first_build_that_made_it(self) -> None:
        others = stand_ins()
        bundle(WORK / "two.zip", "--trial", BUILT, others)
        with zipfile.ZipFile(WORK / "two.zip") as gathered:
            for classifier, folder in (("linux-x86_64", BUILT), ("macosx-arm64", others)):
                name = f"flashattn-{VERSION}-{classifier}.jar"
                taken = gathered.read(f"org/flashattn/flashattn/{VERSION}/{name}")
                self.assertTrue(taken == (folder / name).read_bytes(), classifier)

    def test_is_not_written_if_it_would_be_unfit(self) -> None:
        output = WORK / "unfit.zip"
        self.assertRegex(bundle(output, BUILT, succeeds=False), "no jar .* macosx-arm64")
        unsigned = bundle(output, "--trial", BUILT, key="0123456789ABCDEF", succeeds=False)
        self.assertIn("cannot sign with the key", unsigned)
        if VERSION.endswith("-SNAPSHOT"):
            self.assertIn("expected a release's", bundle(output, stand_ins(), succeeds=False))
        self.assertFalse(output.exists())


class Downloads(Case):
    def assert_downloads(self, artifact: str, platform: str | None, expected: list[str]) -> None:
        options = [f"-Djavacpp.platform={platform}"] if platform else []
        maven(new_project(), "dependency:resolve", *options, artifact=artifact)
        self.assertEqual(classifiers_in(WORK / "local", "flashattn"), sorted(expected))
        systems = [platform] if platform else sorted(SYSTEMS)
        self.assertEqual(classifiers_in(WORK / "local", "javacpp"), systems)

    def test_every_classifier_by_default(self) -> None:
        self.assert_downloads("flashattn-platform", None, CLASSIFIERS)

    def test_javacpp_platform_limits_them_to_one_system(self) -> None:
        for system in SYSTEMS:
            with self.subTest(system):
                own = [classifier for classifier in CLASSIFIERS if classifier.startswith(system)]
                self.assert_downloads("flashattn-platform", system, own)

    def test_the_cpu_artifact_has_no_plugin(self) -> None:
        self.assert_downloads("flashattn-platform-cpu", None, SYSTEMS)
        self.assert_downloads("flashattn-platform-cpu", "linux-x86_64", ["linux-x86_64"])

    def test_gradle(self) -> None:
        project = new_project()
        options = [f"-Pflashattn.{setting}" for setting in coordinates()]
        run(needs("gradle"), "--no-daemon", *options, "installDist", cwd=project)
        jars = project / "build/install/app/lib"
        self.assertEqual(classifiers_in(jars, "flashattn"), sorted(CLASSIFIERS))
        self.assert_works(java("-p", jars, "-m", "com.example/com.example.App"))


class Deployment(Case):
    def test_class_path(self) -> None:
        self.assert_works(java(*class_path()))

    def test_shaded_jar(self) -> None:
        self.assert_works(java("-jar", application() / "app-shaded.jar"))

    def test_spring_boot_jar(self) -> None:
        self.assert_works(java("-jar", application() / "app-boot.jar"))

    def test_module_path(self) -> None:
        self.assert_works(java(*module_path()))

    def test_every_jar_has_a_module_descriptor(self) -> None:
        listed = java(modules(), "--list-modules")
        self.assertNotIn("automatic", listed)
        self.assertEqual(listed.count("\norg.flashattn"), 1 + len(PLATFORM_ARTIFACTS + CLASSIFIERS))

    def test_jlink_image(self) -> None:
        roots = "com.example,org.flashattn.natives.linux.x86_64"
        roots += ",org.flashattn.natives.linux.x86_64.rocm"
        run(needs("jlink"), modules(), "--add-modules", roots, "--output", WORK / "image")
        launcher = (WORK / "image/bin/java",)
        self.assert_works(java("-m", "com.example/com.example.App", launcher=launcher))

    def test_the_pytorch_artifact_loads_its_library_and_asks_for_pytorch(self) -> None:
        project = new_project()
        maven(project, "dependency:copy-dependencies", artifact="flashattn-pytorch")
        jars = project / "target/dependency"
        program = [empty_cache(), "-cp", f"{jars}/*", str(project / "Install.java")]
        self.assertIn("PyTorch is not loaded", run("java", *program, succeeds=False))

    def test_the_distributed_artifact_runs_on_threads(self) -> None:
        project = new_project()
        maven(project, "dependency:copy-dependencies", artifact="flashattn-distributed")
        jars = project / "target/dependency"
        program = [empty_cache(), "-cp", f"{jars}/*", str(project / "Ranks.java")]
        self.assertIn("[2.0, 2.0]", run("java", *program))

    def test_a_missing_plugin_says_what_to_add(self) -> None:
        if not EMULATOR.exists():
            self.skipTest("the emulator, which stands in for a GPU, was not built")
        jars = [str(jar) for jar in application().glob("dependency/*") if "rocm" not in jar.name]
        output = java("-cp", ":".join([f"{application()}/app.jar", *jars]), "com.example.App")
        self.assertIn("CPU: [2.0, 2.0]", output)
        self.assertRegex(output, "ROCM: .*add the jar .* classifier linux-x86_64-rocm")


class Hosts(Case):
    def test_jdk_25_names_the_flag_and_is_silent_with_it(self) -> None:
        launcher = (jdk_25() / "bin/java", "--illegal-native-access=deny")
        for program, allowed in (
            (class_path(), "ALL-UNNAMED"),
            (module_path(), "org.flashattn,org.bytedeco.javacpp"),
        ):
            with self.subTest(allowed):
                flag = f"--enable-native-access={allowed}"
                self.assertIn(flag, run(*launcher, empty_cache(), *program, succeeds=False))
                output = java(flag, *program, launcher=launcher)
                self.assert_works(output)
                self.assertNotIn("warning", output.lower())

    def test_jdk_25_compiles_and_runs_a_program_that_wraps_segments(self) -> None:
        jdk, jars = jdk_25() / "bin", application() / "dependency"
        classes = tempfile.mkdtemp(dir=WORK)
        source = ROOT / "scripts/consumer/Segments.java"
        run(jdk / "javac", "--release=22", "-cp", f"{jars}/*", "-d", classes, source)
        launcher = (jdk / "java", "--illegal-native-access=deny")
        on_class_path = ["--enable-native-access=ALL-UNNAMED", "-cp"]
        as_modules = ["--enable-native-access=org.flashattn,org.bytedeco.javacpp", "-p", str(jars)]
        for options in (
            [*on_class_path, f"{classes}:{jars}/*"],
            [*on_class_path, f"{classes}:{application()}/app-shaded.jar"],
            [*as_modules, "--add-modules=org.flashattn", "-cp", classes],
        ):
            output = java(*options, "Segments", launcher=launcher)
            self.assertRegex(output, r"^Open: \[1.0, 3.0]\nClosed: .*arena.*\nHeap: .*heap.*\n$")

    def test_jdk_25_passes_the_tests_that_older_ones_skip(self) -> None:
        options = [f"-Djvm={jdk_25()}/bin/java", "-Dsurefire.failIfNoSpecifiedTests=false"]
        options += ["-Dtest=ClosedArenaTest,BorrowingTest,ConcurrencyTest#aVirtualThreadMayCall"]
        # Maven finds the test kit only if this run packs it. A phase would build the natives again.
        goals = ["jar:jar", "surefire:test"]
        output = run("mvn", "-B", "-pl=flashattn-presets", "-am", *options, *goals, cwd=ROOT)
        self.assertRegex(output, r"Tests run: [1-9]\d*, Failures: 0, Errors: 0, Skipped: 0\n")

    def test_glibc_2_28_without_libstdcxx(self) -> None:
        if (ROOT / "flashattn-cpp/target/toolchain").read_text() != "pinned":
            self.skipTest("only the pinned toolchain builds for old hosts")
        jdk = jdk_25()
        if "libstdc++" in run("ldd", jdk / "lib/server/libjvm.so"):
            self.skipTest(f"{jdk} itself needs libstdc++; set JDK25_HOME to a Temurin")
        toolchain = run("cmake", "-P", ROOT / "scripts/cmake/toolchain.cmake").splitlines()[-1]
        glibc = Path(toolchain) / "x86_64-conda-linux-gnu/sysroot/lib64"
        # The launcher looks for its JDK around the executable, which here is the dynamic linker.
        home = WORK / "old-host"
        (home / "bin").mkdir(parents=True)
        (home / "lib").symlink_to(jdk / "lib")
        linker = shutil.copy(glibc / "ld-linux-x86-64.so.2", home / "bin")
        launcher = (linker, "--inhibit-cache", "--library-path", glibc, jdk / "bin/java")
        output = java(*class_path(), "/proc/self/maps", launcher=launcher)
        self.assert_works(output)
        self.assertIn("libc-2.28.so", output)
        self.assertNotIn("libstdc++", output)

    def test_old_processors(self) -> None:
        for model, sets in (("Nehalem", "[portable]"), ("Haswell", "[portable, avx2]")):
            with self.subTest(model):
                # The emulator of AMD GPUs, which is no part of the jars, needs a newer processor.
                qemu = (needs("qemu-x86_64"), "-cpu", model, "-U", "FLASHATTN_HIP_LIBRARY")
                output = java(*class_path(), launcher=(*qemu, needs("java"), "-Xint"))
                self.assertIn("CPU: [2.0, 2.0]", output)
                self.assertIn(f"Instructions: {sets}", output)

    def test_c_without_java(self) -> None:
        flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{INSTALL}/include"]
        libraries = [f"-L{INSTALL}/lib", f"-Wl,-rpath,{INSTALL}/lib", "-lflashattn", "-lm"]
        run("cc", *flags, ROOT / "samples/c/attention.c", *libraries, "-o", "attention")
        self.assertIn("25600 of 25600 outputs on cpu are right", run("./attention"))
        if EMULATOR.exists():
            output = run("./attention", "rocm", INSTALL / "lib/libflashattn_rocm.so")
            self.assertIn("25600 of 25600 outputs on rocm are right", output)


if __name__ == "__main__":
    unittest.main(verbosity=2)
