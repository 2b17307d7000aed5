//! Whose container runtime a machine runs: Orbiter's, which is in the folder of each version, or the system's.
//!
//! A node that 0.1.0 made, or that was adopted, has the system's. It gets Orbiter's along with its next version.
//! The scripts follow the file `runtime` in a version's folder, which says that the runtime has been sent.

use orbiter_artifacts::{Artifacts, RUNTIME_PROGRAMS, Version};

use super::probe::NodeProbe;

pub const CNI_FOLDER: &str = "/opt/orbiter/kubernetes/current/cni";
pub const SYSTEM_CNI_FOLDER: &str = "/usr/lib/cni";

impl NodeProbe<'_> {
    pub fn has_runtime(&self, version: Version) -> bool {
        self.is_present(&format!("/opt/orbiter/kubernetes/v{version}/runtime"))
    }

    /// Whether the machine is to run `version` with the system's runtime. containerd never goes back a minor.
    pub fn keeps_system_runtime(&self, version: Version, source: &Artifacts) -> bool {
        let runs_it = self.state("version").and_then(Version::observed) == Some(version);
        let is_newer = self.containerd().is_some_and(|own| own.0[..2] > source.containerd_for(version).0[..2]);
        let has_moved = self.first("own-runtime").is_some() || self.has_runtime(version);
        self.first("member").is_some() && !has_moved && (runs_it || is_newer)
    }

    /// The files of Orbiter's runtime that a member which runs `version` has lost.
    pub fn missing_runtime(&self, version: Version, source: &Artifacts) -> Vec<String> {
        if self.keeps_system_runtime(version, source) {
            return Vec::new();
        }
        let programs = RUNTIME_PROGRAMS.iter().map(|name| format!("/opt/orbiter/kubernetes/current/{name}"));
        let unit = self.first("own-runtime").is_none().then(|| "/etc/systemd/system/containerd.service".to_owned());
        programs.filter(|path| !self.is_present(path)).chain(unit).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubeadm::tests::facts;

    const MEMBER: &str = "member:yes
/var/lib/orbiter/kubernetes/member:NODE=a
/var/lib/orbiter/kubernetes/member:ROLE=worker
/var/lib/orbiter/kubernetes/version:1.34.3";

    /// Whether the system's runtime stays at 1.34.3, 1.34.4 and 1.36.0, and how many files 1.34.3 lacks.
    fn keeps(probed: &str) -> ([bool; 3], usize) {
        let (facts, source) = (facts(&format!("{probed}\nclock:1")), Artifacts::default());
        let (probe, versions) = (NodeProbe::of(&facts).unwrap(), ["1.34.3", "1.34.4", "1.36.0"]);
        let versions = versions.map(|version| version.parse::<Version>().unwrap());
        let missing = probe.missing_runtime(versions[0], &source).len();
        (versions.map(|version| probe.keeps_system_runtime(version, &source)), missing)
    }

    #[test]
    fn a_member_moves_over_with_its_next_version_unless_that_would_lower_containerd() {
        assert_eq!(keeps("containerd:containerd x 2.4.0").0, [false; 3]);
        assert_eq!(keeps(&format!("{MEMBER}\ncontainerd:containerd x 1.6.20")), ([true, false, false], 0));
        assert_eq!(keeps(&format!("{MEMBER}\ncontainerd:containerd x 2.2.1")), ([true, true, false], 0));
    }

    #[test]
    fn a_member_that_has_moved_over_gets_its_lost_files_back() {
        assert_eq!(keeps(&format!("{MEMBER}\nown-runtime:yes")), ([false; 3], 8));
        assert_eq!(keeps(&format!("{MEMBER}\n/opt/orbiter/kubernetes/v1.34.3/runtime:sent")), ([false; 3], 9));
    }
}
