//! Parses what `probe.sh` prints. Missing, surplus or malformed output is an error, and never reads as "absent".

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, anyhow, ensure};
use ipnet::IpNet;
use orbiter_engine::model::FileFacts;

use super::{ObservedFile, ObservedFiles, ObservedUnit, PathEntry, sha256};
use crate::resource;

type InstalledVersions = BTreeMap<String, Option<String>>;

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    /// The probe failed in a way that a file changing meanwhile explains, so it is worth one more try.
    #[error("cannot read the host: {0}; it needs a POSIX sh and coreutils, and files that hold still")]
    FileChanged(String),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

/// The sections of the output, by name. Those of the same name are joined.
pub struct ProbeOutput(BTreeMap<String, Vec<u8>>);

fn malformed(section: &str) -> String {
    format!("the host's answer about {section} is not what was asked; it needs a POSIX sh and coreutils")
}

impl ProbeOutput {
    pub fn split(output: &[u8], marker: &str) -> Self {
        let heading = format!("\n{marker} ");
        let starts: Vec<_> = memchr::memmem::find_iter(output, &heading).collect();
        let ends = starts.iter().copied().skip(1).chain([output.len()]);
        let sections = starts.iter().zip(ends).filter_map(|(start, end)| {
            let section = &output[start + heading.len()..end];
            let (name, body) = section.split_at(memchr::memchr(b'\n', section)?);
            Some((String::from_utf8_lossy(name).into_owned(), &body[1..]))
        });
        let mut joined: BTreeMap<_, Vec<u8>> = BTreeMap::new();
        for (name, body) in sections {
            joined.entry(name).or_default().extend_from_slice(body);
        }
        Self(joined)
    }

    pub fn insert(&mut self, section: &str, text: &str) {
        self.0.insert(section.to_owned(), text.into());
    }

    fn bytes(&self, section: &str) -> anyhow::Result<&[u8]> {
        Ok(self.0.get(section).with_context(|| malformed(section))?)
    }

    pub fn text(&self, section: &str) -> anyhow::Result<Cow<'_, str>> {
        self.bytes(section).map(String::from_utf8_lossy)
    }

    /// The contents of small text files by path, from the output of `head -v`.
    pub fn texts(&self, paths: &[String]) -> anyhow::Result<BTreeMap<String, String>> {
        let all = format!("\n{}", self.text("texts")?);
        let parts = all.strip_prefix("\n==> ").with_context(|| malformed("texts"))?.split("\n==> ");
        let entry = |part: &str| {
            let (path, text) = part.split_once(" <==\n").filter(|(path, _)| paths.iter().any(|asked| asked == path))?;
            Some((path.to_owned(), text.to_owned()))
        };
        parts.map(entry).collect::<Option<_>>().with_context(|| malformed("texts"))
    }

    pub fn files(&self, paths: &BTreeSet<String>) -> anyhow::Result<ObservedFiles> {
        let (kinds, attributes, hashes) = (self.bytes("kinds")?, self.text("attributes")?, self.text("hashes")?);
        let with_content = kinds.iter().filter(|kind| b"fl".contains(kind)).count();
        let counts = [attributes.lines().count(), hashes.split_terminator('\0').count()];
        ensure!(kinds.len() == paths.len() && counts == [with_content; 2], malformed("files"));
        let mut lines = attributes.lines().zip(hashes.split_terminator('\0'));
        let mut next_file = || lines.next().and_then(|(attributes, hash)| file(attributes, hash));
        let inodes = self.text("inodes").unwrap_or_default();
        let mut inodes = inodes.lines();
        let entry = |(path, kind): (&String, &u8)| {
            let found = match kind {
                b'f' => PathEntry::File(next_file()?),
                b'l' => PathEntry::Link(Some(next_file()?)),
                b'd' => PathEntry::Link(None),
                b'F' => PathEntry::Folder { entries: inodes.next()?.parse::<usize>().ok()?.checked_sub(1)? },
                b'o' => PathEntry::Other,
                b'n' => PathEntry::Nothing,
                _ => return None,
            };
            Some((path.clone(), found))
        };
        paths.iter().zip(kinds).map(entry).collect::<Option<_>>().with_context(|| malformed("files"))
    }

    /// Adds the contents to `files`. They arrive end to end, so they are split by size and verified by hash.
    pub fn add_contents(&self, paths: &[&String], files: &mut ObservedFiles) -> Result<(), ProbeError> {
        let (shown, mut rest) = (self.bytes("shown")?, self.bytes("contents")?);
        if shown.len() != paths.len() {
            return Err(anyhow!(malformed("contents")).into());
        }
        for (path, _) in paths.iter().zip(shown).filter(|(_, shown)| **shown == b'y') {
            let changed = || ProbeError::FileChanged(format!("{path} changed while it was read"));
            let Some(PathEntry::File(file) | PathEntry::Link(Some(file))) = files.get_mut(*path) else {
                return Err(changed());
            };
            let content = rest.split_off(..file.size).filter(|content| sha256(content) == file.facts.sha256);
            file.facts.content = str::from_utf8(content.ok_or_else(changed)?).ok().map(str::to_owned);
        }
        Ok(())
    }

    pub fn packages<'a>(&self, names: impl Iterator<Item = &'a str>) -> anyhow::Result<InstalledVersions> {
        let mut packages: BTreeMap<_, _> = names.map(|name| (name.to_owned(), None)).collect();
        if packages.is_empty() {
            return Ok(packages);
        }
        for line in self.text("packages")?.lines().filter(|line| !line.is_empty()) {
            let fields: Vec<_> = line.trim_end().splitn(4, [' ', '=']).collect();
            let [architecture, status, name, version] = fields[..] else { anyhow::bail!(malformed("packages")) };
            if ["installed", "triggers-awaited", "triggers-pending"].contains(&status) {
                for spelling in [name, &format!("{name}:{architecture}")] {
                    packages.entry(spelling.to_owned()).and_modify(|found| *found = Some(version.to_owned()));
                }
            }
        }
        Ok(packages)
    }

    /// The automatically installed packages, from apt's `extended_states`. A package that is installed for several
    /// architectures counts only if all of them are automatic, as `apt-mark manual NAME` changes only the host's own.
    pub fn automatic(&self) -> BTreeSet<String> {
        let [text, listing] = ["automatic", "packages"].map(|section| self.text(section).unwrap_or_default());
        let paragraphs = text.split("Package: ").filter(|paragraph| paragraph.contains("\nAuto-Installed: 1"));
        let names: Vec<_> = paragraphs.filter_map(|paragraph| paragraph.lines().next()).collect();
        let is_all = |name: &&&str| {
            names.iter().filter(|it| it == name).count() >= listing.matches(&format!(" installed {name}=")).count()
        };
        names.iter().filter(is_all).map(|name| (*name).to_owned()).collect()
    }

    pub fn removals(&self) -> Vec<(String, String)> {
        let text = self.text("removals").unwrap_or_default();
        let pairs = text.lines().filter_map(|line| line.split_once(' '));
        pairs.map(|(missing, removed)| (missing.to_owned(), removed.to_owned())).collect()
    }

    pub fn units(&self, services: &BTreeSet<&String>) -> anyhow::Result<BTreeMap<String, ObservedUnit>> {
        let text = self.text("services")?;
        let uptime = self.text("uptime")?.trim().parse().ok().with_context(|| malformed("uptime"))?;
        let units: Option<Vec<_>> = text.split("\n\n").map(|block| unit(block, uptime)).collect();
        let units = units.with_context(|| malformed("services"))?;
        ensure!(units.len() == services.len(), malformed("services"));
        Ok(services.iter().map(|name| resource::unit(name).to_owned()).zip(units).collect())
    }
}

fn file(attributes: &str, hash_line: &str) -> Option<ObservedFile> {
    let [mode, size, uid, gid, owner, group] = attributes.split(':').collect::<Vec<_>>()[..] else { return None };
    let (uid, gid) = (uid.strip_prefix('+')?, gid.strip_prefix('+')?);
    let hash = hash_line.get(..64).filter(|hash| hash.bytes().all(|b| b.is_ascii_hexdigit()))?;
    let name = |name: &str, id: &str| if name == "UNKNOWN" { id } else { name }.to_owned();
    let (mode, owner, group) = (u32::from_str_radix(mode, 8).ok()?, name(owner, uid), name(group, gid));
    let facts = FileFacts { sha256: hash.to_owned(), mode, owner, group, content: None };
    Some(ObservedFile { facts, size: size.parse().ok()?, uid: uid.to_owned(), gid: gid.to_owned() })
}

/// `uptime` is the host's, in seconds.
fn unit(block: &str, uptime: u64) -> Option<ObservedUnit> {
    let property = |name: &str| block.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    let (load, active) = (property("LoadState")?, property("ActiveState")?);
    let enabled = match property("UnitFileState").unwrap_or_default() {
        "enabled" => Some(true),
        "static" | "indirect" | "generated" | "transient" | "alias" => None,
        _ => Some(false),
    };
    let restarts = property("NRestarts").and_then(|count| count.parse().ok()).unwrap_or(0);
    let started: u64 = property("ActiveEnterTimestampMonotonic").and_then(|micros| micros.parse().ok()).unwrap_or(0);
    Some(ObservedUnit {
        exists: load != "not-found",
        masked: load == "masked",
        enabled,
        running: ["active", "reloading", "refreshing"].contains(&active),
        idle: ["inactive", "failed"].contains(&active),
        restarts,
        keeps_dying: restarts >= 3 && active != "inactive" && uptime.saturating_sub(started / 1_000_000) < 120,
    })
}

pub fn os(release: &str) -> BTreeMap<String, String> {
    let settings = release.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('='));
    settings.filter_map(|(key, value)| Some((key.to_owned(), shlex::split(value)?.join(" ")))).collect()
}

/// Parses the output of `ip -o address`. An address with a peer has no prefix length of its own.
pub fn addresses(listing: &str) -> Vec<IpNet> {
    let words = listing.lines().filter_map(|line| line.split_whitespace().nth(3));
    words.filter_map(|word| word.parse().ok().or_else(|| word.parse::<IpAddr>().ok().map(Into::into))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files(kinds: &str, attributes: &str, hashes: &str) -> anyhow::Result<ObservedFiles> {
        let output = format!("noise\nM kinds\n{kinds}\nM attributes\n{attributes}\nM hashes\n{hashes}");
        ProbeOutput::split(output.as_bytes(), "M").files(&["/a".to_owned(), "/b".to_owned()].into())
    }

    #[test]
    fn truncated_or_malformed_output_is_an_error_and_not_an_absent_file() {
        let (attributes, hash) = ("644:0:+0:+0:root:root\n", format!("{}  /b\0", sha256(b"")));
        assert!(matches!(files("nf", attributes, &hash).unwrap()["/b"], PathEntry::File(_)));
        assert!(files("n", "", "").is_err());
        assert!(files("n?", "", "").is_err());
        assert!(files("nf", attributes, "").is_err());
        assert!(files("nf", attributes, &hash[..30]).is_err());
        assert!(files("nf", "644:0\n", &hash).is_err());
        assert!(ProbeOutput::split(b"\nM kinds\nnn", "M").files(&BTreeSet::new()).is_err());
    }

    #[test]
    fn a_package_that_is_half_installed_or_removed_is_not_installed() {
        let output = "\nM packages\nall half-configured a=1\namd64 config-files b=1\namd64 installed c=1:2.0-1\n";
        let found =
            ProbeOutput::split(output.as_bytes(), "M").packages(["a", "b", "c:amd64", "d"].into_iter()).unwrap();
        assert_eq!(found.into_values().collect::<Vec<_>>(), [None, None, Some("1:2.0-1".to_owned()), None]);
    }
}
