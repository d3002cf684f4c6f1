#!/usr/bin/env python3
"""Checks the libraries inside the jars that `mvn package` made.

Needs readelf and nm, cuobjdump for a CUDA plug-in, and llvm-readelf and llvm-objdump for ROCm's and
for the CPU's libraries. The pinned toolchain has them.
"""

import argparse
import re
import struct
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PLATFORM = "linux-x86_64"
ARM = "linux-arm64"
WINDOWS = "windows-x86_64"
GLIBC_FLOOR = (2, 28)
GLIBC_LIBRARIES = re.compile(r"lib(c|m|dl|rt|pthread)\.so\.\d+|ld-linux.*")
JNI_LIBRARY = "libjniFlashAttn.so"
CORE_LIBRARY = "libflashattn.so"
TORCH_LIBRARY = "libflashattn_torch.so"
# What a library needs beside glibc. PyTorch brings libgcc_s.
NEEDS = {JNI_LIBRARY: [CORE_LIBRARY], TORCH_LIBRARY: [CORE_LIBRARY, "libgcc_s.so.1"]}
JNI_DLL = "jniFlashAttn.dll"
CORE_DLL = "flashattn.dll"
WINDOWS_LIBRARIES = re.compile(r"(kernel32|psapi|api-ms-win-crt-.*)\.dll", re.IGNORECASE)
# What the CPU's kernels must use: multiply-adds on whole vectors, conversions of fp16, and AMX.
X86_INSTRUCTIONS = [r"vfmadd\d+ps.*ymm", r"vfmadd\d+ps.*zmm", "vdpbf16ps", "vcvtph2ps"]
CPU_INSTRUCTIONS = {
    PLATFORM: [*X86_INSTRUCTIONS, "tdpbf16ps", "tilerelease"],
    WINDOWS: X86_INSTRUCTIONS,
    ARM: [r"fmla\s+v\d+\.4s", r"fcvtl\s+v\d+\.4s"],
}
# Windows aligns the stack to 16 bytes, and GCC does not make up for it.
ALIGNED_WIDE_MOVE = re.compile(r"vmov(ap[sd]|dqa)(?=.*\().*%[yz]mm")
NO_LIBRARY = re.compile(r"META-INF/.*|.*/|module-info\.class|org/flashattn/natives/.*\.class")
# For the Java API and the classifiers of PLATFORM together.
BUDGET_BYTES = 45_000_000
# For each plug-in: the mangled names of its plain tuned kernels, and the instruction they must use.
# A kernel is plain if its last template argument, or its configuration's, is false or none.
# At head size 256, decoding and int8 attention need every register, and spill a few. So does
# the mma.sync latent kernel with more than 16 rows, and so do some of the other fp32 kernels.
FORWARD = r"\dforward_kernel.*(Lb|OptionSetE)0EE"
CHUNK = r"\dchunk_kernel.*Lb0EE"
BACKWARD = r"\dbackward_kernel.*(Lb|BackwardOptionsE)0EE"
DECODE = r"decode_kernel.*Li(64|128)EEELb0E"
FP8 = r"\deight_bit_kernel.*Lb0EE"
INT8 = r"\deight_bit_kernel.*Li(64|128)ELb1EE"
WARP_LATENT = r"6nvidia\d+latent_kernel.*Li16EE"
NARROW_LATENT = r"6narrow13latent_kernel"
WIDE_LATENT = r"4sm9013latent_kernel"
FP32 = r"fp32_(forward|decode|dq|dk_dv)_kernel.*ConfigI(Lb[01]E)?Li1E"
WARP_WIDE_HEADS = r"6nvidia11wide_kernel|wide_(scores|gradients)_kernel"
WIDE_HEADS = r"4sm90.*11wide_kernel"
TUNED_KERNELS = {
    "sm80": dict.fromkeys(
        [FORWARD, CHUNK, BACKWARD, DECODE, WARP_LATENT, WARP_WIDE_HEADS, FP32], "HMMA"
    ),
    "sm90": dict.fromkeys([FORWARD, CHUNK, BACKWARD, NARROW_LATENT, WIDE_LATENT], "HGMMA")
    | {WIDE_HEADS: "HGMMA", WARP_WIDE_HEADS: "HMMA", FP32: "HMMA"}
    | {DECODE: "HMMA", FP8: "QGMMA", INT8: "IGMMA"},
}
# Newer GPUs than it was compiled for run this plug-in from its PTX.
WITH_PTX = "libflashattn_sm80.so"
# ptxas 12.9 can encode a cp.async that has a cache policy with an odd descriptor register. The GPU
# stops at it with an illegal instruction.
MISENCODED_COPY = re.compile(r"LDGSTS.*desc\[UR\d*[13579]\]")

PLUGINS = [*TUNED_KERNELS, "rocm"]
AMD_ARCHITECTURES = {"gfx90a", "gfx942", "gfx950"}
MFMA_KERNELS = [rf"3amd\d+{name}_kernel" for name in ("forward", "decode", "latent")]
# gfx90a reaches its scratch memory with buffer instructions, which kernels use for nothing else.
SCRATCH_ACCESS = re.compile(r"\b(scratch|buffer)_(load|store)")
LDS_BYTES = 64 * 1024


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def exports_of(library: Path) -> set[str]:
    if library.suffix == ".dll":
        headers = output_of("llvm-objdump", "--private-headers", library)
        return set(re.findall(r"^ +\d+ +0x\w+ +(\S+)$", headers, re.MULTILINE))
    listing = output_of("nm", "--dynamic", "--defined-only", library)
    return {line.split()[-1] for line in listing.splitlines()}


def check_exports(library: Path, expected: set[str]) -> Iterator[str]:
    exported = exports_of(library)
    if library.name in (JNI_LIBRARY, JNI_DLL, TORCH_LIBRARY):
        exported = {name for name in exported if not re.match(r"Java_|JNI_On\w+_", name)}
    if missing := expected - exported:
        yield f"does not export {', '.join(sorted(missing))}"
    if extra := exported - expected:
        yield f"also exports {', '.join(sorted(extra)[:10])}"


def check_portable(library: Path) -> Iterator[str]:
    dynamic = output_of("readelf", "--wide", "--dynamic", "--version-info", library)
    for needed in re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic):
        if needed not in NEEDS.get(library.name, []) and not GLIBC_LIBRARIES.fullmatch(needed):
            yield f"needs {needed}"
    for path in re.findall(r"\((?:RPATH|RUNPATH)\).*\[(.*)\]", dynamic):
        if path != "$ORIGIN":
            yield f"searches for libraries in {path}"
    for major, minor in sorted(set(re.findall(r"GLIBC_(\d+)\.(\d+)", dynamic))):
        if (int(major), int(minor)) > GLIBC_FLOOR:
            yield f"needs glibc {major}.{minor}"


def check_imports(dll: Path) -> Iterator[str]:
    for needed in re.findall(
        r"DLL Name: (\S+)", output_of("llvm-objdump", "--private-headers", dll)
    ):
        if (dll.name, needed) != (JNI_DLL, CORE_DLL) and not WINDOWS_LIBRARIES.fullmatch(needed):
            yield f"needs {needed}"


def check_cpu_kernels(library: Path, platform: str) -> Iterator[str]:
    code = output_of("llvm-objdump", "--disassemble", "--no-show-raw-insn", library)
    for pattern in CPU_INSTRUCTIONS[platform]:
        if not re.search(pattern, code):
            yield f"has no instruction that matches {pattern}"
    if platform == WINDOWS and (move := ALIGNED_WIDE_MOVE.search(code)):
        yield f"has an aligned move of a wide vector: {move[0]}"


def check_kernels(library: Path, tuned: dict[str, str]) -> Iterator[str]:
    """A kernel comes once for each architecture that it was compiled for."""
    usage = output_of("cuobjdump", "--dump-resource-usage", library)
    for name, stack, local in re.findall(r"Function (\S+):\s.*STACK:(\d+).*LOCAL:(\d+)", usage):
        local_bytes = int(stack) + int(local)
        if local_bytes and any(re.search(pattern, name) for pattern in tuned):
            yield f"{name} has {local_bytes} bytes of spills or stack"
    parts = re.split(r"Function : (\S+)", output_of("cuobjdump", "--dump-sass", library))
    kernels = list(zip(parts[1::2], parts[2::2], strict=True))
    for name, code in kernels:
        if MISENCODED_COPY.search(code):
            yield f"{name} has a wrongly encoded cp.async"
    for pattern, instruction in tuned.items():
        matching = [(name, code) for name, code in kernels if re.search(pattern, name)]
        if not matching:
            yield f"has no kernel that matches {pattern}"
        for name, code in matching:
            if instruction not in code:
                yield f"{name} has no {instruction}"
        print(f"{library.name}: read {len(matching)} kernels that match {pattern}")
    if library.name == WITH_PTX and not output_of("cuobjdump", "--list-ptx", library).strip():
        yield "has no PTX"


def code_objects(library: bytes) -> Iterator[tuple[str, bytes]]:
    """The architecture and the content of each, from the library's offload bundles."""
    for bundle in re.finditer(b"__CLANG_OFFLOAD_BUNDLE__", library):
        (entries,) = struct.unpack_from("<Q", library, bundle.end())
        at = bundle.end() + 8
        for _ in range(entries):
            offset, size, name_size = struct.unpack_from("<3Q", library, at)
            at += 24 + name_size
            target = library[at - name_size : at].decode()
            if "amdgcn" in target:
                yield target.rpartition("-")[2], library[bundle.start() + offset :][:size]


def amd_kernels(code_object: Path) -> Iterator[tuple[str, dict[str, str], str]]:
    """The name, the metadata and the instructions of each."""
    listing = output_of("llvm-objdump", "--disassemble", "--no-show-raw-insn", code_object)
    parts = re.split(r"^[0-9a-f]+ <(\S+)>:$", listing, flags=re.MULTILINE)
    code = dict(zip(parts[1::2], parts[2::2], strict=True))
    notes = output_of("llvm-readelf", "--notes", code_object)
    for entry in re.split(r"^  - (?=\.)", notes, flags=re.MULTILINE)[1:]:
        facts = dict(re.findall(r"^    \.(\w+): +(\S+)", entry, re.MULTILINE))
        yield facts["name"], facts, code[facts["name"]]


def check_amd_kernels(library: Path) -> Iterator[str]:
    """Scalar registers that are kept in the lanes of a vector register do not count as spills."""
    names: dict[str, set[str]] = {architecture: set() for architecture in AMD_ARCHITECTURES}
    code_object = library.with_suffix(".co")
    for architecture, content in code_objects(library.read_bytes()):
        code_object.write_bytes(content)
        for name, facts, code in amd_kernels(code_object):
            names.setdefault(architecture, set()).add(name)
            kernel = f"{name} for {architecture}"
            if facts["vgpr_spill_count"] != "0" or SCRATCH_ACCESS.search(code):
                yield f"{kernel} has spills or a stack"
            if facts["uses_dynamic_stack"] != "false":
                yield f"{kernel} has a stack of unknown size"
            if (lds := int(facts["group_segment_fixed_size"])) > LDS_BYTES:
                yield f"{kernel} has {lds} bytes of LDS"
            if any(re.search(pattern, name) for pattern in MFMA_KERNELS) and "v_mfma" not in code:
                yield f"{kernel} has no v_mfma"
    every = set().union(*names.values())
    for architecture, found in sorted(names.items()):
        if missing := every - found:
            yield f"lacks {len(missing)} kernels for {architecture}"
    for pattern in MFMA_KERNELS:
        if not any(re.search(pattern, name) for name in every):
            yield f"has no kernel that matches {pattern}"
    print(f"{library.name}: read {len(every)} kernels for each of {', '.join(sorted(names))}")


def expected_libraries(plugins: list[str]) -> dict[str, dict[str, set[str]]]:
    """Maps each classifier to its libraries, and each library to the symbols that it exports."""
    header = (ROOT / "flashattn-cpp/include/flashattn.h").read_text()
    functions = set(re.findall(r"^FLASHATTN_API [^(]*\b(flashattn_\w+)\(", header, re.MULTILINE))
    hooks = {"JNI_OnLoad", "JNI_OnUnload"}
    jars = {linux: {CORE_LIBRARY: functions, JNI_LIBRARY: hooks} for linux in (PLATFORM, ARM)}
    jars[WINDOWS] = {CORE_DLL: functions, JNI_DLL: hooks}
    for plugin in PLUGINS:
        library = {f"libflashattn_{plugin}.so": {f"flashattn_plugin_{plugin}"}}
        jars[f"{PLATFORM}-{plugin}"] = library if plugin in plugins else {}
    jars[f"{ARM}-sm90"] = jars[f"{PLATFORM}-sm90"]
    return jars


def check_jar(classifier: str, libraries: dict[str, set[str]], portable: bool) -> Iterator[str]:
    jars = list((ROOT / "flashattn-presets/target").glob(f"flashattn-*-{classifier}.jar"))
    if len(jars) != 1:
        yield f"found {len(jars)} jars; expected 1"
        return
    entries = {f"org/flashattn/peer/{classifier}/{name}" for name in libraries}
    with zipfile.ZipFile(jars[0]) as jar, tempfile.TemporaryDirectory() as folder:
        found = {name for name in jar.namelist() if not NO_LIBRARY.fullmatch(name)}
        if found != entries:
            yield f"holds {sorted(found)}; expected {sorted(entries)}"
            return
        for entry in sorted(entries):
            library = Path(jar.extract(entry, folder))
            faults = list(check_exports(library, libraries[library.name]))
            if classifier == WINDOWS:
                faults += check_imports(library)
            elif portable:
                faults += check_portable(library)
            if library.name in (CORE_LIBRARY, CORE_DLL):
                faults += check_cpu_kernels(library, classifier)
            if b"FLASHATTN_EMULATOR" in library.read_bytes():
                faults.append("holds the emulator")
            if classifier == f"{PLATFORM}-rocm":
                faults += check_amd_kernels(library)
            if kernels := TUNED_KERNELS.get(classifier.rpartition("-")[2]):
                faults += check_kernels(library, kernels)
            yield from (f"{library.name} {fault}" for fault in faults)


def check_pytorch(portable: bool) -> Iterator[str]:
    module = ROOT / "integrations/pytorch"
    header = (module / "src/main/cpp/flashattn_torch.h").read_text()
    jars = [
        jar for jar in module.glob("target/*.jar") if not re.search("sources|javadoc", jar.name)
    ]
    if len(jars) != 1:
        yield f"found {len(jars)} jars; expected 1"
        return
    with zipfile.ZipFile(jars[0]) as jar, tempfile.TemporaryDirectory() as folder:
        library = Path(jar.extract(f"org/flashattn/pytorch/{PLATFORM}/{TORCH_LIBRARY}", folder))
        yield from check_exports(library, set(re.findall(r"(flashattn_torch_\w+)\(", header)))
        if portable:
            yield from check_portable(library)


def within_budget() -> bool:
    ours = re.compile(rf"flashattn-[\d.]+(-SNAPSHOT)?(-{PLATFORM}(-\w+)?)?\.jar")
    jars = [
        jar for jar in (ROOT / "flashattn-presets/target").iterdir() if ours.fullmatch(jar.name)
    ]
    size = sum(jar.stat().st_size for jar in jars)
    print(f"{len(jars)} jars take {size / 1e6:.1f} MB; the budget is {BUDGET_BYTES / 1e6:.0f} MB")
    return size <= BUDGET_BYTES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cpu-only", action="store_true", help="expect the plug-ins' jars to be empty"
    )
    parser.add_argument(
        "--classifier",
        choices=list(expected_libraries(PLUGINS)),
        help=f"check this jar, which must be portable, instead of all those of {PLATFORM}",
    )
    arguments = parser.parse_args()
    jars = expected_libraries([] if arguments.cpu_only else PLUGINS)
    if arguments.classifier:
        classifiers, portable = [arguments.classifier], True
    else:
        classifiers = [classifier for classifier in jars if classifier.startswith(PLATFORM)]
        portable = (ROOT / "flashattn-cpp/target/toolchain").read_text() == "pinned"
    if not portable:
        print("Built with the system's toolchain, so portability is not checked.")

    status = 0 if arguments.classifier or within_budget() else 1
    for classifier in classifiers:
        libraries = jars[classifier]
        faults = list(check_jar(classifier, libraries, portable))
        for line in faults or [f"ok ({', '.join(libraries) or 'empty'})"]:
            print(f"{classifier}: {line}")
        status |= bool(faults)
    if not arguments.classifier:
        faults = list(check_pytorch(portable))
        for line in faults or [f"ok ({TORCH_LIBRARY})"]:
            print(f"flashattn-pytorch: {line}")
        status |= bool(faults)
    return status


if __name__ == "__main__":
    sys.exit(main())
