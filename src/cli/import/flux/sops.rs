//! Decrypts with the sops program, which also finds keys of PGP and of key services by its own settings.

use std::path::Path;
use std::time::Duration;

use orbiter_engine::secret::Secret;
use orbiter_engine::{process, text};

use crate::error::{CommandResult, Usage, ensure};

pub struct Sops {
    age_key: Option<Secret>,
}

/// The format in which sops wrote a file, if it did.
pub fn format_in(bytes: &[u8]) -> Option<&'static str> {
    let text = text::decode(bytes).ok()?;
    let marks = [("\"mac\": \"ENC[", "json"), ("sops_mac=ENC[", "dotenv"), ("mac: ENC[", "yaml"), ("[sops]", "ini")];
    let (_, format) = marks.into_iter().find(|(mark, _)| text.contains(mark) && text.contains("ENC[AES256_GCM,"))?;
    Some(format)
}

/// The format in which Flux hands out a decrypted file of this name.
pub fn format_for(name: &str) -> &'static str {
    match name.rsplit_once('.').map(|(_, ending)| ending) {
        Some("yaml" | "yml") => "yaml",
        Some("json" | "dockerconfigjson") => "json",
        Some("env") => "dotenv",
        Some("ini") => "ini",
        _ => "binary",
    }
}

/// Refuses a key file that the commit of the import would take along. `orb_folder` is in the orb's checkout.
pub fn refuse_key_in_checkout(key: &Path, orb_folder: &Path) -> CommandResult<()> {
    let would_be_committed = || {
        let git = orb_folder.ancestors().find_map(|folder| git2::Repository::open(folder).ok())?;
        let (key, root) = (key.canonicalize().ok()?, git.workdir()?.canonicalize().ok()?);
        let path = key.strip_prefix(root).ok()?;
        Some(!git.is_path_ignored(path).ok()? || git.index().ok()?.get_path(path, 0).is_some())
    };
    let next = "move it out of the repository, and if it was ever pushed, replace the key and every secret";
    let refusal = Usage(format!("the age key {} is in the checkout; {next}", key.display()));
    ensure!(would_be_committed() != Some(true), refusal);
    Ok(())
}

impl Sops {
    pub fn new(age_key: Option<&Path>) -> CommandResult<Self> {
        let Some(file) = age_key else { return Ok(Self { age_key: None }) };
        let unusable = |cause: String| Usage(format!("cannot read {}: {cause}; check --age-key", file.display()));
        let saved = Secret::derived(std::fs::read(file).map_err(|error| unusable(error.to_string()))?);
        let key = text::decode(saved.expose()).map_err(|_| unusable("it is not text".to_owned()))?;
        Ok(Self { age_key: Some(Secret::new(key.into_owned())) })
    }

    /// A failure ends the import. Like Flux, this ignores the checksum of the whole file, which kustomize's edits break.
    pub async fn decrypt(&self, what: &str, sealed: &[u8], from: &str, to: &str) -> CommandResult<Vec<u8>> {
        let (key, sealed) = (self.age_key.as_ref().map(Secret::expose_text).transpose()?, text::decode(sealed)?);
        let mut command = process::command("sops");
        command.args(["--config=/dev/null", "--decrypt", "--ignore-mac", "--input-type", from, "--output-type", to]);
        command.arg("/dev/stdin").envs(key.map(|key| ("SOPS_AGE_KEY", key)));
        process::run(&mut command, sealed.as_bytes(), Duration::from_mins(2)).await.map_err(|error| {
            let cause = match error {
                process::ProgramError::Failed { status, .. } if status.code() == Some(128) => {
                    "no key opens it; pass --age-key with the key of Flux's decryption Secret".to_owned()
                }
                // What sops prints may quote the file.
                process::ProgramError::Failed { status, .. } => {
                    format!("sops failed ({status}); try `sops decrypt` on its file, and encrypt no patch")
                }
                _ => error.to_string(),
            };
            Usage(format!("cannot decrypt {what}: {cause}")).into()
        })
    }
}
