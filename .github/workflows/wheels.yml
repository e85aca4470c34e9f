# Builds the Python package for each platform, tries it, and keeps the files with the run. It publishes nothing.
name: Wheels

on:
  push:
    tags: ["**"]
  workflow_dispatch:

permissions:
  contents: read

env:
  RUST: "1.95.0"

jobs:
  build:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # Each is built on its own kind of machine, so that it can be tried there. Windows gets no wheel until the
        # quick tests of platforms.yml have passed on it.
        include:
          - name: linux-x86_64
            runner: ubuntu-24.04
            target: x86_64-unknown-linux-gnu
            manylinux: "2_28"
          - name: linux-aarch64
            runner: ubuntu-24.04-arm
            target: aarch64-unknown-linux-gnu
            manylinux: "2_28"
          - name: macos-arm64
            runner: macos-15
            target: aarch64-apple-darwin
          - name: sdist
            runner: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      # The oldest that the package allows.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Build the wheel
        if: matrix.target
        uses: PyO3/maturin-action@v1
        with:
          rust-toolchain: ${{ env.RUST }}
          target: ${{ matrix.target }}
          manylinux: ${{ matrix.manylinux }}
          args: --release --locked --out dist

      - name: Build the sdist
        if: ${{ !matrix.target }}
        uses: PyO3/maturin-action@v1
        with:
          rust-toolchain: ${{ env.RUST }}
          command: sdist
          args: --out dist

      - name: Install Rust for pip, which compiles the sdist
        if: ${{ !matrix.target }}
        run: |
          rustup toolchain install "$RUST" --profile minimal
          echo "RUSTUP_TOOLCHAIN=$RUST" >> "$GITHUB_ENV"

      - name: Install it
        run: python -m pip install dist/*

      - name: Read the digits
        run: |
          schwann compile examples/digits/model.onnx -o digits.schwann
          schwann run digits.schwann --input examples/digits/inputs.npz
          python - <<'PYTHON'
          import numpy as np
          import schwann

          digits = schwann.load("digits.schwann").run(np.load("examples/digits/inputs.npz"))["digit"]
          assert digits.tolist() == list(range(10)), digits
          PYTHON

      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: dist
          if-no-files-found: error
