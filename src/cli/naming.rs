//! Makes names from other text, for `init` and the imports.

use std::path::Path;

use orbiter_engine::names::Name;

/// An orb name made from the folder's name, or `orb` if that gives no valid name.
pub fn name_after(folder: &Path) -> String {
    let name = name_for(&folder.file_name().unwrap_or_default().to_string_lossy());
    name.parse::<Name>().map_or_else(|_| "orb".to_owned(), |name| name.to_string())
}

/// The words of any text, in lower case and joined by dashes. That may still be too long for a name, or empty.
pub fn name_for(text: &str) -> String {
    let text = text.to_lowercase();
    text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-")
}

/// The name itself, or else the name with the lowest number that makes it free.
pub fn first_free(name: &str, is_free: impl Fn(&str) -> bool) -> String {
    let numbered = (2..u64::MAX).map(|number| format!("{name}-{number}"));
    [name.to_owned()].into_iter().chain(numbered).find(|name| is_free(name)).unwrap_or_default()
}
