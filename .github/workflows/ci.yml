name: ci

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the upgrade test builds kv at the released commit
      - uses: actions/setup-go@v5
        with:
          go-version-file: peers/go.mod # the comparisons need a newer Go than the library
          cache-dependency-path: |
            go.sum
            peers/go.sum
            kubernetes/go.sum
      - uses: mamba-org/setup-micromamba@v2 # for vault, consul and Kubernetes
      - run: .ci/run
