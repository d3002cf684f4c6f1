# shellcheck shell=bash
# Sourced on linux-x86_64. Each use_* function installs a JVM of another platform in the user's
# cache if it is not there, and sets `emulator` and `java` to the two halves of its command.
# shellcheck disable=SC2034 # The caller reads both.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/flashattn

conda_create() { # FOLDER ARGUMENTS...
  local conda
  conda=$(command -v micromamba || command -v mamba || command -v conda) ||
    { echo "Installing $1 needs micromamba, mamba or conda on the PATH." >&2 && return 1; }
  "$conda" create --yes --quiet --override-channels --channel conda-forge --prefix "$@"
}

apt_install() {
  local as_root=(env)
  if ((EUID != 0)); then as_root=(sudo); fi
  echo "Installing the system packages $*"
  "${as_root[@]}" apt-get -qq update
  "${as_root[@]}" DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "$@" \
    > /dev/null
}

# Runs INSTALLER on an emptied FOLDER, unless it has come to its end there before.
once() { # INSTALLER FOLDER
  if [[ -f $2/installed ]]; then return; fi
  echo "Installing $2"
  rm -rf "$2"
  mkdir -p "$2"
  "$1" "$2"
  touch "$2/installed"
}

# Unpacks Debian's arm64 JRE, with an apt state of its own, so the system's packages stay as they are.
install_linux_arm64() {
  local keyring=/usr/share/keyrings/debian-archive-keyring.gpg apt=$1/apt root=$1/root
  # This build of QEMU also emulates the programs that its program starts.
  conda_create "$1/qemu" qemu-execve-aarch64=10
  if [[ ! -f $keyring ]]; then apt_install debian-archive-keyring; fi
  mkdir -p "$apt/lists/partial"
  touch "$apt/status"
  echo "deb [signed-by=$keyring] http://deb.debian.org/debian bookworm main" > "$apt/sources.list"
  local options=(-qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o "APT::Sandbox::User=$(id -un)" -o "Dir::Etc::SourceList=$apt/sources.list"
    -o Dir::Etc::SourceParts=/dev/null -o "Dir::Cache=$apt" -o "Dir::State::Lists=$apt/lists"
    -o "Dir::State::Status=$apt/status")
  apt-get "${options[@]}" update
  (cd "$apt" && apt-get "${options[@]}" download \
    openjdk-17-jre-headless libc6 libgcc-s1 libstdc++6 zlib1g)
  for package in "$apt"/*.deb; do dpkg -x "$package" "$root"; done
  rm -r "$apt"
  # Absolute links would lead to the host's files.
  find "$root" -lname '/*' -printf '%p\0%l\0' |
    while IFS= read -r -d '' link && IFS= read -r -d '' path; do ln -sfn "$root$path" "$link"; done
}

use_linux_arm64() {
  local home=$cache/jvm-linux-arm64
  once install_linux_arm64 "$home"
  emulator=$home/qemu/bin/qemu-execve-aarch64
  java=$home/root/usr/lib/jvm/java-17-openjdk-arm64/bin/java
  # A Cortex-A72 has nothing beyond ARMv8.0, so any later instruction is a fault.
  export QEMU_CPU=cortex-a72 QEMU_LD_PREFIX=$home/root QEMU_EXECVE=$emulator
}

install_windows_x86_64() {
  CONDA_SUBDIR=win-64 CONDA_OVERRIDE_WIN=10 conda_create "$1/jdk" openjdk=17
  wineboot --init
  winecfg -v win10
}

use_windows_x86_64() {
  local home=$cache/jvm-windows-x86_64
  if ! command -v wine > /dev/null; then apt_install wine wine64; fi
  # Without .NET, a browser, menu entries, or a debugger that would wait after a crash.
  export WINEPREFIX=$home/wine WINEDEBUG=-all \
    WINEDLLOVERRIDES='mscoree,mshtml,winemenubuilder.exe,winedbg.exe='
  once install_windows_x86_64 "$home"
  emulator=wine
  java=$home/jdk/Library/lib/jvm/bin/java.exe
}
