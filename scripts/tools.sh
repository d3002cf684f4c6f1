# shellcheck shell=bash
# Sourced from the repository's root: installs the formatters and linters in the user's cache if
# they are not there, and puts them first on the PATH.

toolchain=$(cmake -P scripts/cmake/toolchain.cmake)
python_tools=$(dirname "$toolchain")/python-tools
if ! cmp -s scripts/python-tools.txt "$python_tools/installed.txt"; then
  python3 -m venv --clear "$python_tools"
  "$python_tools/bin/pip" install --quiet --disable-pip-version-check -r scripts/python-tools.txt
  cp scripts/python-tools.txt "$python_tools/installed.txt"
fi
PATH=$python_tools/bin:$toolchain/bin:$PATH

# Lists the files that match the patterns, new ones too, each followed by NUL.
sources() {
  git ls-files -z --cached --others --exclude-standard -- "$@" |
    while IFS= read -r -d '' file; do
      if [[ -f $file ]]; then printf '%s\0' "$file"; fi
    done
}

cpp_sources() { sources '*.h' '*.cpp' '*.cuh' '*.cu'; }
