"""Lists the C ABI and the command line as lines, of which a compatible change only adds more."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
C_MEMBER = re.compile(r"(.+?) (\w+)((?:\[\w+\])?)")


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def jdk_tool(name: str) -> str:
    home = os.environ.get("JAVA_HOME")
    return str(Path(home, "bin", name)) if home else name


def c_abi(header: Path) -> set[str]:
    """The functions of a header, and its constants and layouts as a compiler sees them."""
    lines = set()
    measured: list[tuple[str, str]] = []
    for declaration in c_declarations(header):
        if function := re.fullmatch(r"FLASHATTN_API (.+?) (\w+)\((.*)\)", declaration):
            result, name, parameters = function.groups()
            types = [re.sub(r" \w+$", "", each.strip()) for each in parameters.split(",")]
            lines.add(f"function {name}: ({', '.join(types)}) -> {result}")
        elif enum := re.fullmatch(r"enum \{(.*)\}", declaration):
            names = [each.split("=")[0].strip() for each in enum[1].split(",") if each.strip()]
            measured += [(f"constant {name}: ", name) for name in names]
        elif struct := re.fullmatch(r"typedef struct (\w+) \{ (.*); \} \1", declaration):
            measured += c_layout(struct[1], struct[2].split("; "))
        elif opaque := re.fullmatch(r"typedef struct (\w+) \1", declaration):
            lines.add(f"struct {opaque[1]}: opaque")
        else:
            raise ValueError(f"{header} has a declaration of an unknown form: {declaration}")
    values = c_values(header, [expression for _, expression in measured])
    return lines | {label + value for (label, _), value in zip(measured, values, strict=True)}


def c_declarations(header: Path) -> list[str]:
    source = re.sub(r"/\*.*?\*/|//[^\n]*", "", header.read_text(), flags=re.DOTALL)
    source = re.sub(r"#ifdef __cplusplus.*?#endif|#[^\n]*", "", source, flags=re.DOTALL)
    found = re.findall(r"((?:[^;{]|\{[^}]*\})+);", " ".join(source.split()))
    return [declaration.strip() for declaration in found]


def c_layout(struct: str, members: list[str]) -> Iterator[tuple[str, str]]:
    """Labels and expressions. A struct that starts with its size may grow at its end."""
    if members[0] != "uint64_t size":
        yield f"struct {struct}: fixed size of ", f"sizeof({struct})"
    for member in members:
        parts = C_MEMBER.fullmatch(member)
        if not parts:
            raise ValueError(f"{struct} has a member of an unknown form: {member}")
        yield f"struct {struct}: {member} at ", f"offsetof({struct}, {parts[2]})"


def c_values(header: Path, expressions: list[str]) -> list[str]:
    prints = "".join(f'printf("%lld\\n", (long long)({each}));\n' for each in expressions)
    includes = f'#include <stddef.h>\n#include <stdio.h>\n#include "{header.resolve()}"\n'
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "values.cpp"), Path(folder, "values")
        source.write_text(f"{includes}int main() {{\n{prints}}}\n")
        run(os.environ.get("CXX", "c++"), source, "-o", program)
        return run(program).split()


def command_line(class_path: str, main_class: str) -> set[str]:
    """The commands of a picocli program, with their flags."""
    lister = Path(__file__).with_name("ListCommands.java")
    return set(run(jdk_tool("java"), "-cp", class_path, lister, main_class).splitlines())
