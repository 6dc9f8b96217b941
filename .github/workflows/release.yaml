name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  names:
    runs-on: ubuntu-24.04
    outputs:
      repository: ${{ steps.names.outputs.repository }}
      version: ${{ steps.names.outputs.version }}
    steps:
    - uses: actions/checkout@v4
    - id: names
      run: |
        version=${GITHUB_REF_NAME#v}
        grep -qx "version = \"$version\"" Cargo.toml || { echo "The tag is not the version in Cargo.toml"; exit 1; }
        printf 'version=%s\nrepository=%s\n' "$version" "ghcr.io/${GITHUB_REPOSITORY,,}" >>"$GITHUB_OUTPUT"

  linux:
    needs: names
    strategy:
      matrix:
        include:
        - {architecture: amd64, runner: ubuntu-24.04}
        - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    env:
      IMAGE: ${{ needs.names.outputs.repository }}:${{ needs.names.outputs.version }}
      ARCHITECTURE: ${{ matrix.architecture }}
      TOKEN: ${{ github.token }}
    steps:
    - uses: actions/checkout@v4
    - name: Build and push the image
      run: |
        docker build --build-arg IMAGE --tag "$IMAGE-$ARCHITECTURE" .
        docker login "${IMAGE%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
        docker push "$IMAGE-$ARCHITECTURE"
    - name: Take the CLI from it
      run: |
        docker cp "$(docker create "$IMAGE-$ARCHITECTURE"):/usr/local/bin/matryoshka" .
        ln -s matryoshka kubectl-matryoshka
        tar -czf "matryoshka-linux-$ARCHITECTURE.tar.gz" matryoshka kubectl-matryoshka LICENSE
    - uses: actions/upload-artifact@v4
      with:
        name: linux-${{ matrix.architecture }}
        path: "*.tar.gz"

  macos:
    needs: names
    strategy:
      matrix:
        include:
        - {architecture: amd64, target: x86_64-apple-darwin}
        - {architecture: arm64, target: aarch64-apple-darwin}
    runs-on: macos-15
    env:
      MATRYOSHKA_IMAGE: ${{ needs.names.outputs.repository }}:${{ needs.names.outputs.version }}
      ARCHITECTURE: ${{ matrix.architecture }}
      RUST_TARGET: ${{ matrix.target }}
    steps:
    - uses: actions/checkout@v4
    - run: |
        rustup update stable
        rustup target add "$RUST_TARGET"
        cargo build --locked --release --target "$RUST_TARGET"
        cp "target/$RUST_TARGET/release/matryoshka" .
        ln -s matryoshka kubectl-matryoshka
        tar -czf "matryoshka-darwin-$ARCHITECTURE.tar.gz" matryoshka kubectl-matryoshka LICENSE
    - uses: actions/upload-artifact@v4
      with:
        name: darwin-${{ matrix.architecture }}
        path: "*.tar.gz"

  publish:
    needs: [names, linux, macos]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      REPOSITORY: ${{ needs.names.outputs.repository }}
      VERSION: ${{ needs.names.outputs.version }}
      GH_TOKEN: ${{ github.token }}
    steps:
    - uses: actions/checkout@v4
    - uses: actions/download-artifact@v4
      with:
        path: dist
        merge-multiple: true
    - name: Join the images
      run: |
        docker login "${REPOSITORY%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        docker buildx imagetools create --tag "$REPOSITORY:$VERSION" "$REPOSITORY:$VERSION-"{amd64,arm64}
    - name: Push the chart
      run: |
        sed -i "s|^  repository: matryoshka\$|  repository: $REPOSITORY|" charts/matryoshka/values.yaml
        sed -i "s|runbookURL: |&$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/|" charts/matryoshka/values.yaml
        helm package charts/matryoshka --destination dist
        helm registry login "${REPOSITORY%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        helm push "dist/matryoshka-$VERSION.tgz" "oci://$REPOSITORY/charts"
    - name: Create the release
      run: |
        scripts/provider.sh dist
        cat crds/*.yaml >dist/crds.yaml
        (cd dist && sha256sum -- *) >SHA256SUMS
        gh release create "$GITHUB_REF_NAME" --generate-notes dist/* SHA256SUMS
