name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: mamba-org/setup-micromamba@v2
      - name: Allow the tests' network namespaces
        run: |
          sudo apt-get install --yes strace iproute2
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make tools encoders
      - run: make lint
      - run: make ${{ github.event_name == 'push' && 'test-all' || 'test' }}
