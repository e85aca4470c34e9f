# Runs the quick tests on macOS and Windows. `.ci/run` tests Linux, and only type-checks these two.
name: Platforms

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95.0"
  # Nothing is built twice here.
  CARGO_INCREMENTAL: "0"
  CARGO_PROFILE_DEV_DEBUG: "false"

jobs:
  quick:
    name: ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, windows-2025]
    defaults:
      run:
        # On Windows this is Git Bash.
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      # The oldest that the package allows.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal

      - name: Run the quick tests
        run: scripts/test --quick
