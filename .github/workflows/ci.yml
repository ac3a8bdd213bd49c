name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    container: python:3.15-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/run
