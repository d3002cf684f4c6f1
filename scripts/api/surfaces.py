"""Lists each public interface as lines, of which a compatible change only adds more."""

import os
import re
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

DECLARED_TYPE = re.compile(r"\b(?:class|interface) ([\w.$]+)")
# How a member is implemented is no concern of its callers.
HIDDEN_MODIFIERS = re.compile(r"\b(?:native|synchronized) ")
C_MEMBER = re.compile(r"(.+?) (\w+)((?:\[\w+\])?)")


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def jdk_tool(name: str) -> str:
    home = os.environ.get("JAVA_HOME")
    return str(Path(home, "bin", name)) if home else name


def java_api(jar: Path) -> set[str]:
    """The public types of a jar, with their public and protected members."""
    with zipfile.ZipFile(jar) as archive:
        files = [name for name in archive.namelist() if name.endswith(".class")]
    # Names with a dash are not those of types: module-info, package-info and META-INF.
    names = [name.removesuffix(".class") for name in files if "-" not in name]
    listing = run(jdk_tool("javap"), "-protected", "-constants", "-cp", jar, *names)

    types: dict[str, list[str]] = {}
    for head, body in re.findall(r"^(public .*) \{\n((?:  .*\n)*)\}", listing, re.MULTILINE):
        members = [HIDDEN_MODIFIERS.sub("", line.strip(" ;")) for line in body.splitlines()]
        types[DECLARED_TYPE.findall(head)[0]] = [head, *members]
    # Callers cannot name a superclass that is not public.
    hidden = {f" extends {name.replace('/', '.')}" for name in names} - {
        f" extends {name}" for name in types
    }
    for lines in types.values():
        lines[0] = re.sub(r" extends [\w.$]+", lambda m: "" if m[0] in hidden else m[0], lines[0])
    return {
        f"{name}: {shorten(line)}"
        for name, lines in types.items()
        if all(name[: outer.start()] in types for outer in re.finditer(r"\$", name))
        for line in lines
    }


def shorten(signature: str) -> str:
    """Drops the packages that no reader would mistake."""
    packages = r"\b(?:java\.lang|org\.flashattn(?:\.peer)?)\.(?=[\w$]+(?![\w$]|\.\w))"
    return re.sub(packages, "", signature)


def java_module(jar: Path) -> set[str]:
    """The name of a jar's module, and what it gives to those that require it."""
    description = run(jdk_tool("jar"), "--describe-module", "--file", jar, "--release", "17")
    name = re.findall(r"^([\w.]+)(?:@\S+)? .*module-info\.class", description, re.MULTILINE)
    given = re.findall(r"^(?:exports \S+|requires .*\btransitive\b.*)$", description, re.MULTILINE)
    return {f"module {module}: {line}" for module in name for line in given}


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
