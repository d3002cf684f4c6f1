name: Tools
description: Sets up a JDK, micromamba and the compiler cache. The project's scripts install the rest.

inputs:
  cache-name:
    description: Keeps this job's compiler cache apart from the others'
    required: true

runs:
  using: composite
  steps:
    - uses: actions/setup-java@v6
      with:
        distribution: temurin
        java-version: 17
        cache: maven
    - if: runner.os == 'Linux'
      uses: mamba-org/setup-micromamba@v3
      with:
        init-shell: none
    - if: runner.os == 'Linux'
      uses: actions/cache@v6
      with:
        path: ~/.cache/ccache
        key: ccache/${{ inputs.cache-name }}/${{ github.sha }}
        restore-keys: ccache/${{ inputs.cache-name }}/
