# The server. docs/serving.md says how to run it.

# Both stages have the same Debian, and so the same C library.
FROM rust:1.95-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package schwann-cli

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home schwann \
    && install --directory --owner schwann --group schwann /cache
COPY --from=build /source/target/release/schwann /usr/local/bin/schwann

# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /home/schwann
# The compile cache is then /cache/schwann, which also holds the local copies of one on S3.
ENV XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["schwann", "serve", "--host", "0.0.0.0"]
