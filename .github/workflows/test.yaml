name: test
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      E2E_PROVIDER: kind
    steps:
    - uses: actions/checkout@v4
    - name: Allow the API tests their own network namespace
      run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
    - run: rustup update stable
    - run: make test
    - uses: actions/upload-artifact@v4
      if: failure()
      with:
        name: e2e-artifacts
        path: e2e/artifacts
