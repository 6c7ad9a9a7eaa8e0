# Build from the repository's root: `make image`.

# glibc 2.34 and later has its hosts-file and DNS look-ups built in. An older one loads them from
# shared libraries even in a static program, and the image has none.
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN RUSTC_WORKSPACE_WRAPPER=/source/deploy/static-rustc \
    cargo build --release --locked --bin lastcall --bin kubectl-lastcall

FROM scratch
COPY --from=build /source/target/release/lastcall /source/target/release/kubectl-lastcall /
# A number, because the image has no /etc/passwd and the kubelet must see that it is not root.
USER 65532:65532
ENTRYPOINT ["/lastcall"]
