# shellcheck shell=bash
# Builds the previous release from this repository's history. Sourced after setup.sh, in the repository's root.

# Release 0.1.0.
previous_commit=ad78e6b

# Names a folder in PREVIOUS_RELEASE that has the release's source, and its binary as target/debug/orbiter.
need_previous_release() {
  export PREVIOUS_RELEASE=${tools:?}/previous/$previous_commit
  [ ! -e "$PREVIOUS_RELEASE/.complete" ] || return 0
  if ! git cat-file -e "$previous_commit^{commit}" 2>/dev/null; then
    echo "This checkout lacks the commit $previous_commit; run 'git fetch --unshallow', or clone the repository" >&2
    return 1
  fi
  echo "Building $previous_commit" >&2
  local shared
  shared=$(realpath -m "${CARGO_TARGET_DIR:-target}")
  rm -rf "$PREVIOUS_RELEASE"
  mkdir -p "$PREVIOUS_RELEASE"
  git archive "$previous_commit" | tar -x -C "$PREVIOUS_RELEASE"
  # The build folder, with the compiled dependencies, is shared. The target folder, which gets the binary, is not.
  # Cargo would take the workspace's old crates for today's, but it keeps those built through a wrapper apart.
  # --examples gives the dependencies the features that they have in the tests, and --config today's profile.
  (
    cd "$PREVIOUS_RELEASE" &&
      CARGO_BUILD_BUILD_DIR=$shared CARGO_TARGET_DIR=target RUSTC_WORKSPACE_WRAPPER=$(command -v env) \
        CARGO_INCREMENTAL=0 cargo build --locked --bin orbiter --examples \
        --config 'profile.dev.package."*".debug-assertions=false' \
        --config profile.dev.package.clap_builder.debug-assertions=true
  ) || return
  touch "$PREVIOUS_RELEASE/.complete"
}
