//! Keeps each host's last listing of packages, since asking dpkg is the slowest part of a probe.
//!
//! Every probe still reads the inode, size and change time of the package database. The listing is used again only
//! while those are the same.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use orbiter_engine::names::Name;
use parking_lot::Mutex;

use super::output::ProbeOutput;

const SECTIONS: [&str; 2] = ["packages", "automatic"];

#[derive(Default)]
pub struct PackageListings(Mutex<BTreeMap<Name, Arc<PackageListing>>>);

pub(super) struct PackageListing {
    /// Each package that was asked for, as `NAME=VERSION`.
    asked: Vec<String>,
    /// What the host said of its database just before the listing.
    pub stamp: String,
    sections: [String; 2],
}

impl PackageListings {
    pub fn retain(&self, machines: &BTreeSet<Name>) {
        self.0.lock().retain(|name, _| machines.contains(name));
    }

    pub(super) fn get(&self, machine: &Name, asked: &[String]) -> Option<Arc<PackageListing>> {
        self.0.lock().get(machine).filter(|listing| listing.asked == asked).cloned()
    }

    /// Keeps the listing of `output`, unless a package is missing: the probe then also looks for dpkg's locks.
    pub(super) fn keep(&self, machine: &Name, asked: Vec<String>, output: &ProbeOutput) {
        let text = |section: &str| output.text(section).ok().map(String::from);
        let stamp = text("package-stamp").filter(|stamp| !stamp.is_empty() && text("package-locks").is_none());
        match (stamp, SECTIONS.map(text)) {
            (Some(stamp), [Some(packages), Some(automatic)]) => {
                let listing = PackageListing { asked, stamp, sections: [packages, automatic] };
                self.0.lock().insert(machine.clone(), Arc::new(listing))
            }
            _ => self.0.lock().remove(machine),
        };
    }
}

impl PackageListing {
    /// Adds the listing to an output that has the same stamp, and from which the host has therefore left it out.
    pub fn complete(&self, output: &mut ProbeOutput) {
        if output.text("package-stamp").is_ok_and(|stamp| stamp == self.stamp) {
            SECTIONS.iter().zip(&self.sections).for_each(|(name, text)| output.insert(name, text));
        }
    }
}
