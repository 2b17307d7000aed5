#!/bin/sh
# Copies the manifests of cloudscale's cloud controller into this folder, as they come in no chart.
set -eu
cd "$(dirname "$0")"
clone=$(mktemp -d)
trap 'rm -rf "$clone"' EXIT

git -c advice.detachedHead=false clone --quiet --depth 1 --branch 1.3.0 \
  "${GITHUB:-https://github.com}/cloudscale-ch/cloudscale-cloud-controller-manager" "$clone"
rm -rf ccm/upstream
cp -R "$clone/deploy" ccm/upstream
