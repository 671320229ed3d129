# Builds and tests a wheel on each architecture. For a tag such as v0.2.0, it attaches them to a draft release.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: rustup default 1.95
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: grep -x "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: scripts/build-wheel
      - name: Let the tests make their namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: echo VRAMSCOPE_REQUIRE_NAMESPACES=1 >>"$GITHUB_ENV"
      - run: cargo test --locked
      - run: cargo test --locked --test cli -- --ignored 'wheel::'
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: target/wheels/*.whl
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --verify-tag --generate-notes ./*.whl
        env:
          GH_TOKEN: ${{ github.token }}
