# Builds the image with Docker. It unpacks the layer that scripts/image makes, so both images hold the same files,
# including the third-party notices.
#
#   docker build --tag REF .
#   docker build --tag REF-kube2iam --target kube2iam .
FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends jq
WORKDIR /source
COPY . .
RUN scripts/image --uncompressed --output /image.tar \
 && mkdir /files \
 && tar -xOf /image.tar "$(tar -xOf /image.tar manifest.json | jq -r '.[0].Layers[0]')" | tar -xC /files

FROM scratch AS files
COPY --from=build /files /
ENV PATH=/usr/local/bin

FROM files AS kube2iam
ENTRYPOINT ["/usr/local/bin/kube2iam"]

FROM files AS nodegate
ENTRYPOINT ["/usr/local/bin/nodegate"]
