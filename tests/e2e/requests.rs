//! Reboots, OS upgrades and replacements of real plain machines, and the commands that ask for them.

use std::time::Duration;

use jiff::Timestamp;
use orbiter_testkit::Machines;
use orbiter_testkit::project::{Project, holds_within};

const LIMIT: Duration = Duration::from_mins(1);

/// Counts boots in /boots. The check `test -e /run/well` fails from a boot for as long as /sick exists.
const SERVICE: &str = include_str!("fixtures/requests-service.sh");

/// Installs version 1 of three packages, and offers version 2. `kernel` 2 asks for a reboot, and is not offered yet.
const REPOSITORY: &str = include_str!("fixtures/requests-repository.sh");

/// One pool with `keys`, which are in flow style and end in a comma.
fn listing(machines: &Machines, names: &[&str], keys: &str) -> String {
    let ssh = format!("{{user: root, keyFile: {}}}", machines.key_file().display());
    let spec = format!("{{ssh: {ssh}, pools: {{all: {{{keys} machines: {}}}}}}}", machines.listed(names));
    format!("kind: Orb\nname: test\nproviders:\n  dc: {{kind: StaticProvider, spec: {spec}}}\n")
}

fn boots(machines: &Machines, name: &str) -> usize {
    machines.run(name, "cat /boots").lines().count()
}

#[test]
fn machines_reboot_once_and_one_at_a_time_though_orbiter_is_killed() {
    let machines = Machines::boot(3);
    machines.names().iter().for_each(|name| drop(machines.run(name, SERVICE)));
    let tree = |names: &[&str], time: &str| {
        listing(&machines, names, &format!("rebootAfter: {time}, rollout: {{check: test -e /run/well}},"))
    };
    let project = Project::new(&tree(&["m1", "m2"], "2999-01-01T00:00:00Z"));
    project.takeoff().exits(0).says("a reboot is due after 2999-01-01T00:00:00Z");

    // m1 comes back without sshd until /mute goes, and without its service until /sick does.
    let slow_sshd = "[Service]\nExecStartPre=sh -c 'while [ -e /mute ]; do sleep 0.1; done'\n";
    machines.write("m1", "/etc/systemd/system/ssh.service.d/slow.conf", slow_sshd);
    machines.run("m1", "touch /sick /mute");
    project.commit_tree(&tree(&["m1", "m2", "m3"], &Timestamp::now().to_string()));
    let killed = project.start(&mut project.command(&["takeoff", "--lease-term", "2s"]));
    let is_back = || machines.try_run("m1", "cat /boots").is_some_and(|boots| !boots.is_empty());
    assert!(holds_within(LIMIT, is_back), "{}", killed.log());
    drop(killed);
    project.run(&["plan", "--check"]).exits(3).says("reboots, and does not answer yet").says("waits for m1");

    let mut second = project.start(&mut project.command(&["takeoff"]));
    machines.run("m1", "rm /mute");
    let is_checked = || project.run(&["plan"]).output().contains("waits for its services and the pool's check");
    assert!(holds_within(LIMIT, is_checked), "{}", second.log());
    assert_eq!(["m1", "m2"].map(|name| boots(&machines, name)), [1, 0]);
    machines.run("m1", "rm /sick");
    assert_eq!(second.wait(LIMIT), Some(0), "{}", second.log());

    let refs = project.refs();
    assert_eq!(project.takeoff().exits(0).steps(), [""; 0]);
    assert_eq!(project.refs(), refs);
    assert_eq!(["m1", "m2", "m3"].map(|name| boots(&machines, name)), [1, 1, 0], "m3 came after the time");
}

#[test]
fn an_upgrade_keeps_pins_and_reboots_only_if_that_is_required() {
    let machines = Machines::boot(1);
    machines.run("m1", SERVICE);
    machines.run("m1", REPOSITORY);
    let tree = |key: &str| listing(&machines, &["m1"], &format!("host: {{packages: [pinned=1]}}, {key}"));
    let project = Project::new(&tree(""));
    project.takeoff().exits(0);
    let request = |key: &str| project.commit_tree(&tree(&format!("{key}: {},", Timestamp::now())));
    let versions = || machines.run("m1", "dpkg-query -W -f '${Package}${Version} ' free kernel pinned");

    request("upgradeAfter");
    assert_eq!(project.takeoff().exits(0).steps(), ["m1: upgrade the OS packages"]);
    assert_eq!((versions().as_str(), boots(&machines, "m1")), ("free2 kernel1 pinned1 ", 0));
    machines.run("m1", "cat /repo/kernel2.entry >>/repo/Packages");
    assert_eq!(project.takeoff().exits(0).steps(), [""; 0]);

    request("upgradeAfter");
    machines.write("m1", "/etc/apt/sources.list.d/gone.list", "deb [trusted=yes] file:/gone ./\n");
    project.takeoff().exits(1).says("apt cannot read all of the host's sources");
    machines.run("m1", "rm /etc/apt/sources.list.d/gone.list");
    let steps = ["m1: upgrade the OS packages", "m1: reboot", "m1: record that it is back"];
    assert_eq!(project.takeoff().exits(0).steps(), steps);
    assert_eq!((versions().as_str(), boots(&machines, "m1")), ("free2 kernel2 pinned1 ", 1));

    // A process that still runs the code of a replaced file is reason enough for a reboot.
    machines.run("m1", "cp /bin/sleep /usr/bin/old; systemd-run -q -p Type=exec /usr/bin/old 1d; rm /usr/bin/old");
    request("upgradeAfter");
    assert_eq!(project.takeoff().exits(0).steps(), steps);

    request("replaceAfter");
    project.takeoff().exits(3).says("nothing can take the place of a listed machine");
    machines.wipe("m1");
    machines.run("m1", REPOSITORY);
    project.takeoff().exits(0);
}

#[test]
fn the_machines_of_a_counted_pool_are_replaced_by_name_or_all_at_once() {
    let machines = Machines::for_orb();
    let pool = "    spec:\n      pools:\n        web:\n          count: 2 # enough\n";
    let orb = machines.orb_name();
    let project = Project::new(&format!("kind: Orb\nname: {orb}\nproviders:\n  lab:\n    kind: LocalProvider\n{pool}"));
    project.takeoff().exits(0);

    project.run(&["node", "replace", "lab-web-3"]).exits(2).says("there is no machine `lab-web-3`");
    project.run(&["node", "replace", "lab-web-1"]).exits(0).says("commit it");
    project.commit("Replace one machine");
    project.takeoff().exits(0);
    assert_eq!(machines.names(), ["lab-web-2", "lab-web-3"]);

    project.commit_tree(&format!("{}      replaceAfter: {}\n", project.read("orb.yml"), Timestamp::now()));
    let steps = project.takeoff().exits(0).steps();
    let changes = steps.iter().filter_map(|step| step.split_once(": ")?.1.strip_suffix(" the machine"));
    let changes: Vec<_> = changes.filter(|verb| *verb != "mark").collect();
    assert_eq!(changes, ["create", "delete", "create", "delete"]);
    assert_eq!(machines.names(), ["lab-web-4", "lab-web-5"]);
    assert_eq!(project.takeoff().exits(0).steps(), [""; 0]);
}

#[test]
fn node_reboot_edits_the_file_that_lists_the_machine_or_says_why_not() {
    let provider = |machines: &str| {
        format!("# The racks.\nkind: StaticProvider\nspec:\n  pools:\n    all:\n      machines:\n{machines}")
    };
    let racks = provider(
        "        - name: a # top\n          address: 203.0.113.1
        - &b {name: b, address: 203.0.113.2}
        - {<<: *b, name: c, address: 203.0.113.3}\n",
    );
    let project = Project::blank();
    project.write("racks.yml", &racks);
    project.write("more.yml.j2", provider("        - {name: d, address: 203.0.113.{{ 2 + 2 }}}\n"));
    let providers = "{dc: {include: racks.yml}, more: {include: more.yml.j2}}";
    project.write("orb.yml", format!("kind: Orb\nname: test\nproviders: {providers}\n"));
    project.git(&["init", "--quiet"]);

    project.run(&["node", "reboot", "b"]).exits(2).says("YAML anchor").says("for b by hand");
    project.run(&["node", "reboot", "d"]).exits(2).says("cannot edit more.yml.j2: it is a template");
    project.run(&["node", "replace", "a"]).exits(2).says("a is a listed machine in no cluster");
    assert_eq!(project.read("racks.yml"), racks);

    let before = Timestamp::now();
    let done = project.run(&["node", "reboot", "a", "--json"]).exits(0).json();
    let time: Timestamp = done["value"].as_str().unwrap().parse().unwrap();
    assert!(before < time && time <= Timestamp::now());
    let expected = racks.replace(".113.1\n", &format!(".113.1\n          rebootAfter: {time}\n"));
    assert_eq!(project.read("racks.yml").replace('"', ""), expected);
    project.run(&["validate"]).exits(0);
}
