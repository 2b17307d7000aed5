//! A batch that dies before each of its programs, and one that finds a disk full.

use orbiter_engine::model::DesiredService;
use orbiter_engine::shell::{ShellOutput, ShellStream};

use super::*;

const PROGRAMS: &str = "chmod chown cp ln mkdir mv rm rmdir sync systemctl";
const LISTING: &str = "find /w /etc/systemd/system -printf '%p %y %m\\n' | sort; cat /w/old";

/// A file that was there before us, one in a new folder, and a service that tells which version it started with.
fn version(text: &str) -> DesiredHost {
    let unit = "[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=/usr/bin/cp /w/new/file /run/started\n";
    let service = DesiredService { restart_on: ["/w/new/file".to_owned()].into(), ..DesiredService::default() };
    let unit = format!("{unit}[Install]\nWantedBy=multi-user.target\n");
    let files = [("/w/old", text), ("/w/new/file", text), ("/etc/systemd/system/app.service", &unit)];
    DesiredHost { services: [("app".to_owned(), service)].into(), ..with_files(&files) }
}

/// A shell whose scripts do not sleep. The service of [`version`] is a oneshot, so its state is final once it has
/// started, and a step need not watch it for a while.
struct ShellWithoutSleep(Arc<dyn Shell>);

#[async_trait::async_trait]
impl Shell for ShellWithoutSleep {
    async fn exec(&self, mut command: ShellCommand) -> anyhow::Result<ShellOutput> {
        command.script.insert_str(0, "sleep() { :; }\n");
        self.0.exec(command).await
    }

    async fn open_tcp(&self, host: &str, port: u16) -> anyhow::Result<Box<dyn ShellStream>> {
        self.0.open_tcp(host, port).await
    }
}

impl Rig {
    fn with_fuse() -> Self {
        let rig = Self::boot(1);
        rig.machines.write("m1", "/fuse", include_str!("fuse.sh"));
        rig.run("mkdir /w; printf theirs >/w/old; chmod 600 /w/old; chmod +x /fuse");
        // Each daemon-reload would run all generators, and the service needs none.
        rig.run("rm /usr/lib/systemd/system-generators/*");
        rig.run(&format!("for name in {PROGRAMS}; do ln -s /fuse /usr/local/bin/$name; done"));
        rig
    }

    /// Kills the batch before its program of that number, and converges. False if it had fewer programs.
    /// The script `whole` must print one of `states` after the kill.
    async fn survive(&self, program: usize, desired: &DesiredHost, whole: &str, states: &[&str]) -> bool {
        println!("before program {program}");
        let shell: Arc<dyn Shell> = Arc::new(ShellWithoutSleep(self.root_shell()));
        let steps = self.plan_with_shell(desired, shell.clone()).await.plan.steps;
        self.run(&format!("echo {program} >/run/fuse"));
        for step in steps {
            if (step.work)(steps::context()).await.is_err() {
                break;
            }
        }
        let found = self.run(&format!("if /usr/bin/rm /run/fuse; then echo spared; else echo killed; fi; {whole}"));
        let (fate, found) = found.split_once('\n').unwrap();
        assert!(states.contains(&found), "{found:?} before program {program}");
        // A restart may have to wait for a plan of its own.
        for repairs in 0.. {
            let plan = self.plan_with_shell(desired, shell.clone()).await.plan;
            if plan.is_converged() {
                break;
            }
            let errors: Vec<_> = plan.errors.iter().map(|error| &error.text).collect();
            let next = plan.steps.first().map(|step| &step.actions);
            assert!(repairs < 2 && errors.is_empty(), "after {repairs} repairs: {errors:?} {next:?}");
            for step in plan.steps {
                (step.work)(steps::context()).await.unwrap();
            }
        }
        fate == "killed"
    }

    async fn survive_version(&self, program: usize, [old, new]: [&str; 2]) -> bool {
        let was_killed = self.survive(program, &version(new), "cat /w/old", &[old, new]).await;
        assert_eq!(self.run("cat /w/old /w/new/file /run/started"), new.repeat(3));
        was_killed
    }
}

#[tokio::test]
async fn a_first_batch_and_a_removal_that_are_killed_at_any_point_leave_whole_files_and_converge_later() {
    let mut rig = Rig::with_fuse();
    let blank = rig.run(LISTING);
    for program in 0.. {
        // Each version differs from the last, so that /run/started cannot be left over.
        let text = program.to_string();
        rig.goal = Goal::Present;
        let mut was_killed = rig.survive_version(program, ["theirs", &text]).await;
        rig.goal = Goal::Absent;
        was_killed |= rig.survive(program, &version(&text), "cat /w/old", &[&text, "theirs"]).await;
        let leftovers =
            "if systemctl is-active -q app; then echo app runs; fi; ls -A /var/lib/orbiter 2>/dev/null || :";
        assert_eq!(rig.run(&format!("{LISTING}; {leftovers}")), blank);
        if !was_killed {
            return assert!(program > 15, "only {program} programs were counted");
        }
    }
}

#[tokio::test]
async fn an_update_that_is_killed_at_any_point_leaves_whole_files_and_converges_later() {
    let mut rig = Rig::with_fuse();
    let blank = rig.run(LISTING);
    rig.converge(&version("0")).await;
    let mut program = 0;
    while rig.survive_version(program, [&program.to_string(), &(program + 1).to_string()]).await {
        program += 1;
    }
    assert!(program > 10, "only {program} programs were counted");
    rig.goal = Goal::Absent;
    rig.converge(&version("0")).await;
    assert_eq!(rig.run(LISTING), blank);
}

#[tokio::test]
async fn many_new_files_arrive_whole_from_another_file_system_wherever_the_batch_is_killed() {
    let rig = Rig::with_fuse();
    rig.run("mount -t tmpfs -o mode=755 tmpfs /w");
    let mut desired = DesiredHost::default();
    desired.files.extend((0..10).map(|number| (format!("/w/{number}"), plain_file("whole"))));
    rig.converge(&desired).await;
    for program in 0.. {
        rig.run("/usr/bin/rm /w/*");
        let was_killed = rig.survive(program, &desired, "grep -sLx whole /w/* || :", &[""]).await;
        assert_eq!(rig.run("ls -A /w | tr -d '\\n'"), "0123456789");
        if !was_killed {
            return assert!(program > 10, "only {program} programs were counted");
        }
    }
}

#[tokio::test]
async fn a_full_disk_is_named_and_keeps_the_old_file() {
    let rig = Rig::boot(1);
    rig.run("for folder in /w /var/lib/orbiter; do mkdir $folder; mount -t tmpfs -o size=1m tmpfs $folder; done");
    let mut old = "old".to_owned();
    rig.converge(&with_files(&[("/w/file", &old)])).await;
    for (folder, cause) in [("/w", "No space left on device; free some"), ("/var/lib/orbiter", "has free space")] {
        let new = folder.repeat(200_000 / folder.len());
        rig.run(&format!("cat /dev/zero >{folder}/ballast 2>/dev/null || truncate -s -40K {folder}/ballast"));
        let listing = rig.run("find /w /var/lib/orbiter ! -name stage | sort");
        assert_fails(rig.apply(&with_files(&[("/w/file", &new)])).await, cause);
        assert!(rig.run("cat /w/file") == old);
        assert_eq!(rig.run("find /w /var/lib/orbiter ! -name stage | sort"), listing);
        rig.run(&format!("rm {folder}/ballast"));
        assert_eq!(rig.converge(&with_files(&[("/w/file", &new)])).await, ["write /w/file"]);
        old = new;
    }
}
