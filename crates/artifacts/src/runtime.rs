//! The container runtime that goes with a version of Kubernetes: containerd, runc and the CNI plugins.

use std::fmt;

use crate::artifact::{Architecture, Packages, Recipe, strings};

const RUNC: &str = "1.4.3";
const CNI_PLUGINS: &str = "1.9.1";

/// The runtime's programs, by their paths in a version's folder on a node.
pub const RUNTIME_PROGRAMS: [&str; 8] = [
    "containerd",
    "containerd-shim-runc-v2",
    "ctr",
    "runc",
    "cni/bridge",
    "cni/host-local",
    "cni/loopback",
    "cni/portmap",
];

/// Major, minor and patch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ContainerdVersion(pub [u16; 3]);

impl fmt::Display for ContainerdVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(f, "{major}.{minor}.{patch}")
    }
}

/// How to get one of [`RUNTIME_PROGRAMS`] from its project's release on GitHub.
pub(crate) fn official(program: &str, containerd: ContainerdVersion, architecture: Architecture) -> Recipe {
    let download = |project: &str, version: &str, file: &str, checksums: &str| {
        let folder = format!("{project}/releases/download/v{version}");
        Recipe::Download { path: format!("{folder}/{file}"), checksums: format!("{folder}/{checksums}") }
    };
    if program == "runc" {
        return download("opencontainers/runc", RUNC, &format!("runc.{architecture}"), "runc.sha256sum");
    }
    if let Some(plugin) = program.strip_prefix("cni/") {
        let file = format!("cni-plugins-linux-{architecture}-v{CNI_PLUGINS}.tgz");
        let archive = download("containernetworking/plugins", CNI_PLUGINS, &file, &format!("{file}.sha256"));
        return Recipe::InArchive { archive: Box::new(archive), path: plugin.to_owned() };
    }
    // The other build needs glibc 2.35, which RHEL 9 lacks.
    let file = format!("containerd-static-{containerd}-linux-{architecture}.tar.gz");
    let archive = download("containerd/containerd", &containerd.to_string(), &file, &format!("{file}.sha256sum"));
    Recipe::InArchive { archive: Box::new(archive), path: format!("bin/{program}") }
}

/// How to get one of [`RUNTIME_PROGRAMS`] from Debian, as conda-forge has no containerd.
pub(crate) fn of_debian(program: &str) -> Recipe {
    let current = Packages::debian(["containerd", "containernetworking-plugins"]);
    let (packages, folder) = match program {
        // Debian 13's runc needs a newer glibc than Debian 12 has.
        "runc" => (Packages::OldDebian(strings(["runc"])), "usr/sbin"),
        _ if program.starts_with("cni/") => (current, "usr/lib"),
        _ => (current, "usr/bin"),
    };
    Recipe::InArchive { archive: Box::new(Recipe::Unpack(packages)), path: format!("{folder}/{program}") }
}
