name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/actions/tools
        with:
          cache-name: checks
      - run: .ci/run

  fuzz:
    if: github.event_name != 'pull_request'
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: [abi, replay]
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/actions/tools
        with:
          cache-name: fuzz-${{ matrix.target }}
      - run: scripts/fuzz ${{ matrix.target }} 600 "${GITHUB_RUN_NUMBER}000000000"

  linux-x86_64:
    uses: ./.github/workflows/classifier.yml
    with:
      platform: linux-x86_64
      tester: ubuntu-24.04

  linux-arm64:
    uses: ./.github/workflows/classifier.yml
    with:
      platform: linux-arm64
      tester: ubuntu-24.04-arm

  windows-x86_64:
    uses: ./.github/workflows/classifier.yml
    with:
      platform: windows-x86_64
      tester: windows-2022

  macosx-arm64:
    uses: ./.github/workflows/classifier.yml
    with:
      platform: macosx-arm64
      builder: macos-15
      tester: macos-15

  # A plug-in is always built. It is tested if a repository variable names a runner with its GPU.
  linux-x86_64-sm80:
    uses: ./.github/workflows/classifier.yml
    with:
      platform: linux-x86_64
      backend: sm80
      tester: ${{ vars.SM80_RUNNER }}

  linux-x86_64-sm90:
    uses: ./.github/workflows/classifier.yml
    with:
      platform: linux-x86_64
      backend: sm90
      tester: ${{ vars.SM90_RUNNER }}

  linux-x86_64-rocm:
    uses: ./.github/workflows/classifier.yml
    with:
      platform: linux-x86_64
      backend: rocm
      tester: ${{ vars.ROCM_RUNNER }}

  linux-arm64-sm90:
    uses: ./.github/workflows/classifier.yml
    with:
      platform: linux-arm64
      backend: sm90
      builder: ubuntu-24.04-arm
      tester: ${{ vars.ARM64_SM90_RUNNER }}

  # Makes the bundle, which a maintainer then uploads to Maven Central.
  release:
    if: github.ref_type == 'tag'
    needs:
      - checks
      - fuzz
      - linux-x86_64
      - linux-arm64
      - windows-x86_64
      - macosx-arm64
      - linux-x86_64-sm80
      - linux-x86_64-sm90
      - linux-x86_64-rocm
      - linux-arm64-sm90
    runs-on: ubuntu-24.04
    environment: release
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/actions/tools
        with:
          cache-name: release
      - uses: actions/download-artifact@v8
        with:
          pattern: jar-*
          path: target/classifiers
      - run: >-
          mvn -B --no-transfer-progress -Prelease -DskipTests -Dflashattn.backends=cpu
          -Dflashattn.toolchain=pinned package
      - run: gpg --batch --import <<< "$GPG_PRIVATE_KEY"
        env:
          GPG_PRIVATE_KEY: ${{ secrets.GPG_PRIVATE_KEY }}
      - run: >-
          scripts/release_bundle.py --url "$URL" --scm-url "$URL.git"
          --developer "$GITHUB_REPOSITORY_OWNER" --key "$GPG_KEY_ID" target/classifiers
        env:
          URL: ${{ github.server_url }}/${{ github.repository }}
          GPG_KEY_ID: ${{ vars.GPG_KEY_ID }}
          GPG_PASSPHRASE: ${{ secrets.GPG_PASSPHRASE }}
      - uses: actions/upload-artifact@v7
        with:
          name: maven-central-bundle
          path: target/flashattn-bundle.zip
          if-no-files-found: error
