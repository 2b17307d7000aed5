//! Writes the text of the scripts that hosts run.

use orbiter_engine::shell::quote;

/// A shell that rebuilds a list item by item takes quadratic time.
const ITEMS_PER_CALL: usize = 100;
/// The kernel limits a program's arguments to 2 MiB, and a script may put a folder before each.
const BYTES_PER_CALL: usize = 400_000;

/// Strips comments and indentation from one of our own scripts that every host gets in every run.
pub fn compact(script: &str) -> String {
    let code = script.lines().map(str::trim_start).filter(|line| !line.is_empty() && !line.starts_with('#'));
    code.flat_map(|line| [line, "\n"]).collect()
}

/// One line of shell that calls `function` with quoted arguments.
pub fn call(function: &str, arguments: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    arguments.into_iter().fold(function.to_owned(), |line, argument| line + " " + &quote(argument.as_ref())) + "\n"
}

/// Calls `function` at least once, each time with `first` and the next few of `items`.
pub fn call_in_parts(function: &str, first: &[&str], items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    call_in_parts_of(ITEMS_PER_CALL, function, first, items)
}

/// Like [`call_in_parts`], with up to `most` items in each call.
pub fn call_in_parts_of(
    most: usize,
    function: &str,
    first: &[&str],
    items: impl IntoIterator<Item = impl AsRef<str>>,
) -> String {
    let items: Vec<_> = items.into_iter().collect();
    let Some(longest) = items.iter().map(|item| item.as_ref().len() + 1).max() else { return call(function, first) };
    let parts = items.chunks((BYTES_PER_CALL / longest).clamp(1, most));
    parts.map(|part| call(function, first.iter().copied().chain(part.iter().map(AsRef::as_ref)))).collect()
}
