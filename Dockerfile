FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY src src
# Cargo refuses a manifest that declares a test whose file is missing.
COPY tests tests
# The name under which the image is published: the default of --helper-image.
ARG IMAGE
# Static, because the binary is also copied into tenants' pods, whose images have no C library.
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/source/target,sharing=locked \
    env ${IMAGE:+MATRYOSHKA_IMAGE=$IMAGE} \
      cargo rustc --locked --release --bin matryoshka -- -C target-feature=+crt-static -C link-arg=-Wl,-z,pack-relative-relocs \
    && cp target/release/matryoshka /matryoshka

FROM scratch
COPY --from=build /matryoshka /usr/local/bin/matryoshka
# For the pods that reach S3.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY LICENSE /LICENSE
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/matryoshka"]
CMD ["operator"]
