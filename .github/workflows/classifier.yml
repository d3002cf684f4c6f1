# Builds the jar of one classifier, and tests it where it will run. See docs/building.md.
name: Classifier

on:
  workflow_call:
    inputs:
      platform:
        type: string
        required: true
      backend:
        description: cpu for the platform's own jar, or a plug-in
        type: string
        default: cpu
      builder:
        description: The label of the runner that builds
        type: string
        default: ubuntu-24.04
      tester:
        description: The label of the runner that tests; if empty, nothing is tested
        type: string
        required: true

env:
  PLATFORM: ${{ inputs.platform }}
  BACKEND: ${{ inputs.backend }}
  CLASSIFIER: ${{ inputs.backend == 'cpu' && inputs.platform || format('{0}-{1}', inputs.platform, inputs.backend) }}

defaults:
  run:
    shell: bash

jobs:
  build:
    runs-on: ${{ inputs.builder }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/actions/tools
        with:
          cache-name: ${{ env.CLASSIFIER }}
      # The C++ tests need it, and only the pinned toolchain brings its own.
      - if: runner.os == 'macOS'
        run: brew install doctest
      - run: scripts/build-platform "$PLATFORM" "-Dflashattn.backends=$BACKEND" "-Dflashattn.toolchain=$TOOLCHAIN"
        env:
          TOOLCHAIN: ${{ runner.os == 'Linux' && 'pinned' || 'system' }}
      - if: runner.os == 'Linux'
        run: source scripts/tools.sh && scripts/check_binaries.py --classifier "$CLASSIFIER"
      - uses: actions/upload-artifact@v7
        with:
          name: jar-${{ env.CLASSIFIER }}
          path: flashattn-presets/target/flashattn-*-${{ env.CLASSIFIER }}.jar
          if-no-files-found: error
      - uses: actions/upload-artifact@v7
        with:
          name: tests-${{ env.CLASSIFIER }}
          path: target/platforms/${{ inputs.platform }}
          retention-days: 2

  test:
    needs: build
    # Code from a pull request never runs on the self-hosted GPU runners.
    if: inputs.tester != '' && (inputs.backend == 'cpu' || github.event_name != 'pull_request')
    runs-on: ${{ inputs.tester }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-java@v6
        with:
          distribution: temurin
          java-version: 17
      - uses: actions/download-artifact@v8
        with:
          name: tests-${{ env.CLASSIFIER }}
          path: target/platforms/${{ inputs.platform }}
      # Naming the back end makes its absence a failure.
      - run: JAVA_OPTS="-Dflashattn.test.backends=$BACKEND" scripts/test-platform "$PLATFORM"
