//! The base systems that the machines of all labs share. Each appears atomically, and never changes once built.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, chown, lchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use orbiter_engine::egress::Egress;
use orbiter_engine::process;
use sha2::{Digest, Sha256};

use super::system::{self, FIRST_ID, IDS, SYSTEM_PATH, folders_in, remove_folder};
use super::{Lab, ROOT};

const RECIPE: &str = include_str!("base.sh");
const BUILD_TIME: Duration = Duration::from_mins(30);
const LOCK: &str = "bases.lock";
const UNFINISHED: &str = "unfinished";

/// The system that local machines run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, schemars::JsonSchema)]
pub enum LocalImage {
    #[default]
    #[serde(rename = "debian-12")]
    Debian12,
    #[serde(rename = "debian-13")]
    Debian13,
}

impl LocalImage {
    fn recipe(self) -> String {
        RECIPE.replace("SUITE", if self == Self::Debian12 { "bookworm" } else { "trixie" })
    }

    /// The name of the base that this version's recipe builds.
    pub(super) fn base(self) -> String {
        hex::encode(&Sha256::digest(self.recipe())[..6])
    }
}

fn bases() -> PathBuf {
    Path::new(ROOT).join("bases")
}

pub(super) fn folder(name: &str) -> PathBuf {
    bases().join(name).join("root")
}

pub fn has_base(image: LocalImage) -> bool {
    bases().join(image.base()).exists()
}

/// Builds the base unless it exists.
pub async fn build_base(image: LocalImage, egress: &Egress, progress: impl Fn(&str)) -> anyhow::Result<()> {
    if has_base(image) {
        return Ok(());
    }
    system::check_bastion()?;
    let path = format!("{}:{SYSTEM_PATH}", std::env::var("PATH").unwrap_or_default());
    ensure!(
        std::env::split_paths(&path).any(|folder| folder.join("mmdebstrap").exists()),
        "local machines need the program mmdebstrap; install the packages mmdebstrap and debian-archive-keyring"
    );
    let lock = system::lock_file(LOCK)?;
    if !system::try_lock(&lock)? {
        progress("waiting for another process that builds it");
        system::until("another build of the base system", BUILD_TIME, || Ok(system::try_lock(&lock)?.then_some(())))
            .await?;
    }
    if has_base(image) {
        return Ok(());
    }

    let unfinished = bases().join(UNFINISHED);
    remove_folder(&unfinished).await?;
    system::make_folder(&bases(), 0o755)?;
    system::make_folder(&unfinished, 0o711)?;
    progress("installing Debian with mmdebstrap, which takes a minute or two, once");
    // The build runs in its own namespaces, so no mount and no process outlasts it. It keeps the proxy settings.
    let mut build = process::command("unshare");
    build.args(["--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", &image.recipe(), "base"]);
    build.arg(folder(UNFINISHED)).env("PATH", path).env_remove("TMPDIR").current_dir("/");
    build.envs(egress.variables());
    process::run(&mut build, &[], BUILD_TIME).await.context("cannot build the machines' base system")?;

    // Close the folder, as its setuid programs will give the machines' ids to any user of the bastion who reaches them.
    system::make_folder(&unfinished, 0o710)?;
    progress("handing its files to the machines' ids");
    let finished = tokio::task::spawn_blocking(move || {
        shift_owners(&folder(UNFINISHED))?;
        chown(bases().join(UNFINISHED), None, Some(FIRST_ID))?;
        rustix::fs::syncfs(fs::File::open(bases())?)?;
        fs::rename(bases().join(UNFINISHED), bases().join(image.base())).map(|()| lock)
    });
    let _lock = finished.await?.context("cannot finish the machines' base system")?;
    remove_unused().await
}

fn shift_owners(path: &Path) -> std::io::Result<()> {
    let found = path.symlink_metadata()?;
    // A file with hard links is visited more than once, and must be shifted only once.
    if found.uid() < IDS {
        lchown(path, Some(FIRST_ID + found.uid()), Some(FIRST_ID + found.gid()))?;
        if !found.is_symlink() {
            // A change of owner clears the setuid bit.
            fs::set_permissions(path, found.permissions())?;
        }
    }
    if found.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| shift_owners(&entry?.path()))?;
    }
    Ok(())
}

/// Removes the bases of earlier recipes that no machine runs on.
async fn remove_unused() -> anyhow::Result<()> {
    let mut used = BTreeSet::from([LocalImage::Debian12, LocalImage::Debian13].map(LocalImage::base));
    for lab in Lab::all()? {
        used.extend(lab.machines()?.into_iter().map(|machine| machine.base));
    }
    for unused in folders_in(&bases())?.into_iter().filter(|name| !used.contains(name)) {
        fs::rename(bases().join(unused), bases().join(UNFINISHED))?;
        remove_folder(&bases().join(UNFINISHED)).await?;
    }
    Ok(())
}

/// Removes what a killed build left.
pub(super) async fn remove_unfinished() -> anyhow::Result<()> {
    let lock = system::lock_file(LOCK)?;
    if system::try_lock(&lock)? {
        remove_folder(&bases().join(UNFINISHED)).await?;
    }
    Ok(())
}
