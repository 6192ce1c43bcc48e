name: release
on:
  push:
    tags: ['v*']
defaults:
  run:
    shell: bash
jobs:
  linux:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal
      - run: cargo test --locked
      - run: .ci/release
      - uses: actions/upload-artifact@v4
        with: {name: dist-linux, path: target/dist}
      - uses: actions/upload-artifact@v4
        with:
          name: agent
          path: |
            target/x86_64-unknown-linux-gnu/release/gpudeploy
            target/x86_64-unknown-linux-gnu/release/gpudeploy-agent
  client:
    needs: linux
    strategy:
      matrix:
        os: [macos-15, macos-15-intel, windows-2025]
    runs-on: ${{ matrix.os }}
    env:
      # A client that needs no Visual C++ runtime installed.
      CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUSTFLAGS: -C target-feature=+crt-static
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: '3.12'}
      - uses: actions/download-artifact@v4
        with: {name: agent, path: target/agent}
      - run: rustup toolchain install stable --profile minimal
      - run: .ci/release target/agent/gpudeploy
      - uses: actions/upload-artifact@v4
        with: {name: 'dist-${{ matrix.os }}', path: target/dist}
  publish:
    needs: client
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with: {pattern: 'dist-*', path: dist, merge-multiple: true}
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes dist/*
        env:
          GH_TOKEN: ${{ github.token }}
