# shellcheck shell=bash
# Installs what is missing on a Debian or Ubuntu machine. Sourced by the scripts beside it.

tools=${XDG_CACHE_HOME:-$HOME/.cache}/orbiter-tools
export PATH=$tools/bin:$HOME/.cargo/bin:$PATH:/usr/sbin:/sbin

# What it takes to build Orbiter and to run local machines.
base_packages=(build-essential ca-certificates curl debian-archive-keyring git iproute2 libssl-dev mmdebstrap
  nftables openssh-client pkg-config util-linux zlib1g-dev)

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo --preserve-env env "PATH=$PATH" "$@"; fi
}

is_installed() {
  [ "$(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null)" = installed ]
}

need_packages() {
  local package missing=()
  for package in "$@"; do
    is_installed "$package" || missing+=("$package")
  done
  [ ${#missing[@]} != 0 ] || return 0
  echo "Installing ${missing[*]}" >&2
  # A broken third-party source fails the update without harming what we need.
  as_root apt-get update -qq || true
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    -o DPkg::Lock::Timeout=300 "${missing[@]}" >/dev/null
}

# need_server PACKAGE UNIT...: for a program that tests start themselves. Debian would leave it listening to the world.
need_server() {
  local unit
  is_installed "$1" && return
  need_packages "$1"
  shift
  [ -d /run/systemd/system ] || return 0
  for unit in "$@"; do as_root systemctl disable --quiet --now "$unit" || true; done
}

need_rust() {
  local wanted found
  wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
  found=$(rustc --version 2>/dev/null | cut -d' ' -f2) || true
  [ -n "$found" ] && printf '%s\n' "$wanted" "$found" | sort --check=quiet --version-sort && return
  echo "Installing Rust $wanted" >&2
  command -v rustup >/dev/null ||
    curl --proto '=https' -fsSL https://sh.rustup.rs | sh -s -- -y --no-modify-path --default-toolchain "$wanted"
  rustup toolchain install --profile default "$wanted"
  export RUSTUP_TOOLCHAIN=$wanted
  hash -r
}

need_micromamba() {
  command -v micromamba >/dev/null && return
  echo "Installing micromamba" >&2
  local release=https://github.com/mamba-org/micromamba-releases/releases/latest/download/micromamba-linux-64
  [ "$(uname -m)" != aarch64 ] || release=${release%64}aarch64
  mkdir -p "$tools/bin"
  curl -fsSL -o "$tools/micromamba.part" "$release"
  echo "$(curl -fsSL "$release.sha256" | cut -c1-64)  $tools/micromamba.part" | sha256sum --check --quiet
  chmod +x "$tools/micromamba.part"
  mv "$tools/micromamba.part" "$tools/bin/micromamba"
}

# need_conda PACKAGE[=VERSION] PROGRAM...: puts these programs of a conda-forge package on PATH.
need_conda() {
  local package=$1 prefix=$tools/conda/${1/=/-} program
  shift
  if [ ! -e "$prefix/.complete" ]; then
    need_micromamba
    echo "Installing $package" >&2
    rm -rf "$prefix"
    micromamba create -q -y -p "$prefix" --override-channels -c conda-forge "$package" >/dev/null
    touch "$prefix/.complete"
  fi
  mkdir -p "$tools/bin"
  for program in "$@"; do ln -sf "$prefix/bin/$program" "$tools/bin/$program"; done
}

# Unpacked rather than installed: in Debian 12 it comes with a server that would start.
need_promtool() {
  command -v promtool >/dev/null && return
  echo "Installing promtool" >&2
  local folder
  folder=$(mktemp -d)
  as_root apt-get update -qq || true
  (cd "$folder" && { apt-get download -qq promtool || apt-get download -qq prometheus; } 2>/dev/null)
  dpkg-deb --extract "$folder"/*.deb "$folder/files"
  install -D "$folder/files/usr/bin/promtool" "$tools/bin/promtool"
  rm -rf "$folder"
}

# need_archive NAME PACKAGE,...: these packages of Debian 12 as $tools/NAME.tar, to be unpacked on a local machine.
need_archive() {
  [ ! -e "$tools/$1.tar" ] || return 0
  echo "Fetching $1" >&2
  mkdir -p "$tools"
  as_root mmdebstrap --quiet --variant=extract --skip=output/dev --format=tar --include="$2" bookworm - >"$tools/$1.part"
  mv "$tools/$1.part" "$tools/$1.tar"
}

# need_python NAME PIP_ARGUMENT...: a virtual environment in $tools/python/NAME, with these packages.
need_python() {
  local prefix=$tools/python/$1
  shift
  need_packages python3-venv
  [ -x "$prefix/bin/pip" ] || python3 -m venv "$prefix"
  "$prefix/bin/pip" install --quiet --disable-pip-version-check "$@"
}

# need_npm PACKAGE@VERSION: puts the programs of an npm package on PATH, and a Node.js that is new enough for them.
need_npm() {
  local prefix=$tools/npm/$1
  need_conda nodejs=24
  export PATH=$prefix/node_modules/.bin:$tools/conda/nodejs-24/bin:$PATH
  [ ! -e "$prefix/.complete" ] || return 0
  echo "Installing $1" >&2
  npm install --silent --ignore-scripts --prefix "$prefix" "$1"
  touch "$prefix/.complete"
}

# need_gateway_api RELEASE: names a folder of its definitions in GATEWAY_API_CRDS, unless that is set.
need_gateway_api() {
  [ -z "${GATEWAY_API_CRDS:-}" ] || return 0
  export GATEWAY_API_CRDS=$tools/gateway-api/$1
  local file=$GATEWAY_API_CRDS/standard-install.yaml
  [ ! -e "$file" ] || return 0
  echo "Downloading the Gateway API $1" >&2
  curl -fsSL --create-dirs -o "$file.part" \
    "https://github.com/kubernetes-sigs/gateway-api/releases/download/$1/standard-install.yaml"
  mv "$file.part" "$file"
}

# need_cloud_sources OWNER/REPOSITORY@TAG...: names a folder of these repositories in CLOUD_SOURCES, unless that is set.
need_cloud_sources() {
  [ -z "${CLOUD_SOURCES:-}" ] || return 0
  export CLOUD_SOURCES=$tools/cloud-sources
  local source folder tag
  for source in "$@"; do
    folder=$CLOUD_SOURCES/${source%@*} tag=refs/tags/${source#*@}
    git init --quiet --bare "$folder"
    git -C "$folder" show-ref --quiet "$tag" ||
      git -C "$folder" fetch --quiet --depth 1 "https://github.com/${source%@*}" "$tag:$tag"
  done
}

need_base() {
  need_packages "${base_packages[@]}"
  need_rust
  need_micromamba
  need_conda kubernetes-client=1.34.3 kubectl
}

need_control_plane() {
  need_conda etcd etcd
  need_conda kubernetes-server=1.34.3 kube-apiserver kube-controller-manager
}

need_test_tools() {
  need_packages age chromium chromium-driver openssl sudo
  need_packages fish python3-jsonschema python3-ruamel.yaml zsh
  need_archive dnf createrepo-c,dnf,gpg,gpg-agent,rpm
  need_promtool
  need_server docker-registry docker-registry.service
  need_server haproxy haproxy.service
  need_server squid squid.service
  need_server openssh-server ssh.socket ssh.service
  need_control_plane
  need_conda kubernetes-helm helm
  need_conda seaweedfs weed
  need_conda go-sops sops
}

# run_as_root [NAME=VALUE...]: tests and benchmarks make namespaces and cgroups, so cargo runs them as root, with these
# variables. It does not build as root.
run_as_root() {
  local host runner="env $*"
  [ "$(id -u)" = 0 ] || runner="sudo --preserve-env env PATH=$PATH $*"
  host=$(rustc -vV | sed -n 's/^host: //p' | tr 'a-z-' 'A-Z_')
  export "CARGO_TARGET_${host}_RUNNER=$runner"
}
