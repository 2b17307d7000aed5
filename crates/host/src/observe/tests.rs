//! Tests of the probe's output, from real shells and with damage.

use std::fs;

use orbiter_engine::model::{DesiredService, DesiredUser};
use orbiter_testkit::hostile::{self, SHELLS, for_all, run_script};
use proptest::collection::btree_map;

use super::*;
use crate::tests::{file_name, with_files};

const MARK: &str = r#"{"owner":{"id":"0a","name":"prod"},"machine":"0b","since":"2026-01-01T00:00:00Z"}"#;
const INVENTORY: &str = r#"{"files":{"/etc/motd":{"nodes":["providers/dc"]}},"services":{}}"#;
const MAINTENANCE: &str = r#"{"ordered":true}"#;

/// The complete output for the request of `parse_sample`.
fn sample() -> String {
    let texts = [
        (BOOT_ID, "boot"),
        (records::MARK, MARK),
        (records::INVENTORY, INVENTORY),
        (records::MAINTENANCE, MAINTENANCE),
        (OS_RELEASE[0], "ID=debian\nNAME=\"Debian GNU/Linux\""),
    ];
    let texts = texts.map(|(path, text)| format!("==> {path} <==\n{text}\n")).join("\n");
    let sections = [
        ("flags", "systemd\napt\n"),
        ("connection", "192.0.2.1 50000 192.0.2.5 22\n"),
        ("architecture", "x86_64\n"),
        ("addresses", "2: eth0    inet 192.0.2.5/24 scope global eth0\n"),
        ("notes", "inventory\nrestart.app\n"),
        ("texts", &texts),
        ("kinds", "fn"),
        ("attributes", "644:5:+0:+0:root:root\n"),
        ("hashes", &format!("{}  /etc/motd\0", sha256(b"hello"))),
        ("shown", "y"),
        ("contents", "hello"),
        ("packages", "amd64 installed chrony=4.3-2 \n"),
        ("uptime", "600\n"),
        ("services", "LoadState=loaded\nActiveState=active\nUnitFileState=enabled\n"),
        ("account ops", "/bin/sh\n\nops adm\n"),
        ("sudo ops", ""),
        ("keys ops", "ssh-ed25519 AAAA ops\n"),
        ("check", "passes\n"),
    ];
    sections.map(|(name, body)| format!("\nM {name}\n{body}")).concat()
}

fn parse_sample(output: &[u8]) -> Result<HostObservation, ProbeError> {
    let desired = DesiredHost {
        packages: [("chrony".to_owned(), None)].into(),
        services: [("app".to_owned(), DesiredService::default())].into(),
        users: [("ops".to_owned(), DesiredUser::default())].into(),
        ..with_files(&[("/etc/motd", ""), ("/etc/new", "")])
    };
    let request = FactsRequest { files: ["/etc/motd".to_owned()].into(), addresses: true, ..FactsRequest::default() };
    parse(&ProbeOutput::split(output, "M"), &ProbeRequest::new(&desired, &request, Some("true")))
}

fn content<'a>(files: &'a ObservedFiles, path: &str) -> Option<&'a str> {
    files[path].file()?.facts.content.as_deref()
}

#[test]
fn garbled_output_is_refused_or_answers_all_that_was_asked() {
    assert_eq!(content(&parse_sample(sample().as_bytes()).unwrap().files, "/etc/motd"), Some("hello"));
    for_all(2000, hostile::mutated(sample()), |output| match parse_sample(&output) {
        Ok(observed) => {
            assert!(observed.files.keys().eq(["/etc/motd", "/etc/new"]));
            assert!(observed.facts.packages.keys().eq(["chrony"]) && observed.accounts.keys().eq(["ops"]));
            assert!(matches!(content(&observed.files, "/etc/motd"), None | Some("hello")));
        }
        Err(error) => assert!(error.to_string().contains("; "), "{error}"),
    });
}

#[test]
fn output_that_lacks_a_section_is_refused() {
    let sample = sample();
    for (start, _) in sample.match_indices("\nM ") {
        let end = sample[start + 1..].find("\nM ").map_or(sample.len(), |length| start + 1 + length);
        let rest = [&sample[..start], &sample[end..]].concat();
        assert!(parse_sample(rest.as_bytes()).is_err(), "{}", &sample[start..end]);
    }
}

#[test]
fn a_record_of_a_newer_format_is_refused_and_not_called_damaged() {
    for (path, record) in [(records::MARK, MARK), (records::INVENTORY, INVENTORY), (records::MAINTENANCE, MAINTENANCE)]
    {
        let with = |other: &str| parse_sample(sample().replace(record, other).as_bytes());
        let numbered = |format: u8| record.replacen('{', &format!(r#"{{"format":{format},"#), 1);
        with(&numbered(1)).unwrap();
        let newer = format!("{path} on the host has format 2, and this Orbiter reads up to 1; upgrade Orbiter");
        assert_eq!(with(&numbered(2)).unwrap_err().to_string(), newer);
        assert_eq!(with(r#"{"format":2,"files":7}"#).unwrap_err().to_string(), newer);
        assert!(with(&record[..9]).unwrap_err().to_string().contains("is damaged"));
    }
}

#[test]
fn files_of_any_name_and_content_are_read_as_they_are() {
    for_all(16, btree_map(file_name(), hostile::text(), 1..8), |files| {
        let folder = tempfile::tempdir().unwrap();
        let place = |name: &str| format!("{}/{name}", folder.path().display());
        files.iter().for_each(|(name, text)| fs::write(place(name), text).unwrap());
        let paths: BTreeSet<_> = files.keys().flat_map(|name| [place(name), place(&format!("{name}+"))]).collect();
        let shown: Vec<_> = paths.iter().collect();
        let calls = call("read_files", &paths) + &read_contents("read_contents", &shown);
        let script = LIBRARY.clone() + &script("MARKER", &calls);
        for shell in SHELLS {
            let output = ProbeOutput::split(run_script(shell, &script, b"").stdout.as_bytes(), "MARKER");
            let mut found = output.files(&paths).unwrap();
            output.add_contents(&shown, &mut found).unwrap();
            for (name, text) in &files {
                assert_eq!(content(&found, &place(name)), Some(text.as_str()));
                assert!(matches!(found[&place(&format!("{name}+"))], PathEntry::Nothing));
            }
        }
    });
}

#[test]
fn a_long_list_tells_each_files_owner_and_each_missing_file() {
    let folder = tempfile::tempdir().unwrap();
    let place = |number: usize| format!("{}/{number}", folder.path().display());
    let paths: BTreeSet<_> = (0..300).map(place).collect();
    (0..300).filter(|number| number % 3 != 0).for_each(|number| fs::write(place(number), number.to_string()).unwrap());
    let script = LIBRARY.clone() + &script("MARKER", &format!("expects_root=yes\n{}", call("read_files", &paths)));
    for (gid, group) in [(0, "root"), (1, "daemon")] {
        std::os::unix::fs::chown(place(200), Some(0), Some(gid)).unwrap();
        for shell in SHELLS {
            let output = ProbeOutput::split(run_script(shell, &script, b"").stdout.as_bytes(), "MARKER");
            let found = output.files(&paths).unwrap();
            for number in 0..300 {
                let found = found[&place(number)].file().map(|it| (it.facts.sha256.clone(), it.facts.group.as_str()));
                let expected = (sha256(number.to_string().as_bytes()), if number == 200 { group } else { "root" });
                assert_eq!(found, (number % 3 != 0).then_some(expected));
            }
        }
    }
}

#[test]
fn a_package_is_not_automatic_for_its_copy_of_another_architecture() {
    let listing = "amd64 installed libc6=2 \ni386 installed libc6=2 \namd64 installed curl=7 \n";
    let marks = ["libc6\nArchitecture: i386", "curl\nArchitecture: amd64"];
    let marks = marks.map(|package| format!("Package: {package}\nAuto-Installed: 1\n")).join("--\n");
    let output = ProbeOutput::split(format!("\nM packages\n{listing}\nM automatic\n{marks}").as_bytes(), "M");
    assert_eq!(output.automatic(), ["curl".to_owned()].into());
}
