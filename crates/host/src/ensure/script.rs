//! The shell functions that change a host, and the command that runs a script which calls them.

use orbiter_engine::egress::{CAS_FILE, PROXY_FILE};
use orbiter_engine::rollback;
use orbiter_engine::secret::{Content, Secret};
use orbiter_engine::shell::{ShellCommand, ShellInput};

use crate::records;
use crate::script_text::compact;

/// A longer script is streamed, for which a slow link gets as long as it makes progress.
const LONGEST_UNSTREAMED: usize = 64 << 10;

pub fn own_functions() -> String {
    let places = format!("mark={} notes={} inventory={}\n", records::MARK, records::NOTES, records::INVENTORY);
    let places = places + &format!("proxy_file={PROXY_FILE} cas_file={CAS_FILE}\n");
    let parts = [
        include_str!("../common.sh"),
        include_str!("apply.sh"),
        include_str!("checks.sh"),
        include_str!("dnf.sh"),
        include_str!("users.sh"),
        include_str!("restore.sh"),
    ];
    places + &compact(&parts.concat())
}

/// The functions of `apply.sh` and its companions, ready to be called.
pub fn library() -> String {
    compact(&rollback::functions()) + &own_functions()
}

/// Sends the script as input. None of it runs until all has arrived.
pub fn command(script: String) -> ShellCommand {
    command_with_contents(script, Vec::new())
}

/// Sends `contents` after the script, which must `receive` them. They never pass through the shell's memory.
pub fn command_with_contents(script: String, contents: Vec<Content>) -> ShellCommand {
    // The script is secret, since it holds the contents of small files.
    if contents.is_empty() && script.len() <= LONGEST_UNSTREAMED {
        return ShellCommand::new("").input(ShellInput::Script(Secret::derived(script))).exclusive();
    }
    let command = if contents.is_empty() {
        ShellCommand::new(r#"batch=$(cat); eval "$batch""#)
    } else {
        let read = r#"batch=$(dd bs=256k iflag=count_bytes,fullblock count="$size" status=none); eval "$batch""#;
        ShellCommand::new(read).var("size", script.len())
    };
    let parts = [Content::Secret(Secret::derived(script))].into_iter().chain(contents);
    command.input(ShellInput::Parts(parts.collect())).exclusive()
}
