//! A rendered file, with its place on a machine.

/// A file that Orbiter keeps on members.
pub struct ManagedFile {
    pub path: &'static str,
    /// The file's name in an upload to the scripts.
    pub name: &'static str,
    pub text: String,
}
