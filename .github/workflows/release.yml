# A tag vVERSION makes a release. Started by hand, this builds and tries the packages, and publishes nothing.
# The work is in packaging/, which tests/suites/package runs too.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  packages:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: windows-2025, target: x86_64-pc-windows-msvc }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    env:
      TARGET: ${{ matrix.target }}
      PYTHON: python
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: mamba-org/setup-micromamba@v2
        if: runner.os == 'Linux'
        with:
          init-shell: none
      - run: rustup default 1.95.0
      - run: python -m pip install wheel pipx
      - name: Build and pack
        run: |
          command=$(packaging/build)
          packaging/pack "$TARGET" dist "$command"
      - name: Check that an old Linux can run it
        if: runner.os == 'Linux'
        run: packaging/check-glibc dist/*.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ matrix.target }}
          path: dist
          if-no-files-found: error

      - run: cd dist && sha256sum winverbs* >SHA256SUMS
      - name: Install the archive, as the action does
        uses: ./
        with:
          from: dist
      - name: Try the archive
        run: winverbs demo
      - name: Try the wheel
        run: python -m pipx run --spec ./dist/*.whl winverbs demo
      - name: Try the .deb, with a stock program
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install -y ./dist/*.deb ibverbs-utils
          /usr/bin/winverbs demo
          /usr/bin/winverbs run -- ibv_devices | grep wv_lo

  crates:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: rustup default 1.95.0
      - name: Check that the tag names this version
        if: github.event_name == 'push'
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: cargo publish --locked --workspace --dry-run

  github:
    if: github.event_name == 'push'
    needs: [packages, crates]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: packages-*
          merge-multiple: true
      - run: sha256sum winverbs* >SHA256SUMS
      - name: Make the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          IS_EARLY: ${{ contains(github.ref_name, '-') }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes --prerelease="$IS_EARLY" winverbs* SHA256SUMS

  pypi:
    if: vars.PUBLISH_TO_PYPI == 'true'
    needs: github
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    environment: release
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: packages-*
          merge-multiple: true
      - run: mkdir dist && mv ./*.whl dist
      - uses: pypa/gh-action-pypi-publish@release/v1

  crates-io:
    if: vars.PUBLISH_TO_CRATES_IO == 'true'
    needs: github
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    environment: release
    steps:
      - uses: actions/checkout@v5
      - run: rustup default 1.95.0
      - run: cargo publish --locked --workspace
        env:
          CARGO_REGISTRY_TOKEN: ${{ secrets.CARGO_REGISTRY_TOKEN }}
