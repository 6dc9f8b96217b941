name: audit
on:
  push:
    branches: [main]
  pull_request:
  schedule:
  - cron: "17 5 * * 1"
permissions:
  contents: read
jobs:
  audit:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
    - uses: actions/checkout@v4
    - run: rustup update stable
    - run: make audit
