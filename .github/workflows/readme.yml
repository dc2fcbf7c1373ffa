# Runs the README's two commands on each system.
name: README

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  commands:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
        python: ["3.11"]
        include:
          - system: ubuntu-latest
            python: "3.14" # The newest that ONNX Runtime is built for.
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Answer a question
        run: |
          pip install .
          bitmill run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" < /dev/null | tee answer.txt
          grep -q Paris answer.txt
      - name: Run the tests
        run: pip install ".[test]" && pytest -n auto
