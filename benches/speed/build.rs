//! The cold build of `scripts/quickstart`, against that of release 0.1.0, by processor time.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use orbiter_testkit::project::finish;
use tempfile::TempDir;

use crate::figures::{Figure, FigureTarget};

/// Release 0.1.0, whose quick start made a release build.
const PREVIOUS: &str = "ad78e6b";
const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

/// Each build runs once, whatever `RUNS` says: it takes minutes, and other work changes its processor time little.
pub fn run() -> Vec<Figure> {
    let source = new_folder();
    let archive = source.path().join("source.tar");
    finish(as_owner("git", CHECKOUT.as_ref()).args(["archive", PREVIOUS, "--output"]).arg(&archive), b"").exits(0);
    finish(as_owner("tar", source.path()).arg("-xf").arg(&archive), b"").exits(0);
    let today = cold_build(CHECKOUT.as_ref(), &[], "debug");
    let previous = cold_build(source.path(), &["--release"], "release");
    vec![Figure::ratio(
        "processor time of the quick start's build, over 0.1.0's",
        today,
        previous,
        FigureTarget::AtMost(0.6),
    )]
}

/// The processor seconds of `cargo build` in an empty target folder. The binary lands in its folder `output`.
fn cold_build(source: &Path, flags: &[&str], output: &str) -> f64 {
    eprintln!("building {} in an empty {output} folder", source.display());
    let target = new_folder();
    let mut build = as_owner("time", source);
    build.args(["--format", "%U %S", "cargo", "build", "--locked"]).args(flags);
    // A compiler cache or a shared build folder would make the build warm.
    build.envs(["CARGO_TARGET_DIR", "CARGO_BUILD_BUILD_DIR"].map(|name| (name, target.path())));
    build.envs([("RUSTC_WRAPPER", ""), ("RUSTC_WORKSPACE_WRAPPER", "")]).env_remove("CARGO_INCREMENTAL");
    let run = finish(&mut build, b"").exits(0);
    finish(Command::new(target.path().join(output).join("orbiter")).arg("--version"), b"").exits(0).says("orbiter ");
    let times = run.stderr.lines().last().expect("GNU time's last line");
    let seconds: f64 = times.split(' ').map(|time| time.parse::<f64>().expect("a number of seconds")).sum();
    eprintln!("{seconds:.0} s of processor time");
    seconds
}

fn owner() -> (u32, u32) {
    let checkout = fs::metadata(CHECKOUT).expect("the checkout exists");
    (checkout.uid(), checkout.gid())
}

/// Benchmarks run as root, whose files must not end up in the user's cache of crates.
fn as_owner(program: &str, folder: &Path) -> Command {
    let (user, group) = owner();
    let mut command = Command::new(program);
    command.uid(user).gid(group).current_dir(folder);
    command
}

/// It lies below the target folder, since /tmp may be too small for a build.
fn new_folder() -> TempDir {
    let (user, group) = owner();
    let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).expect("a temp folder");
    chown(folder.path(), Some(user), Some(group)).expect("we are root");
    folder
}
