//! The next step for a cause whose message names none. It comes from the code's entry on the troubleshooting page.

use orbiter_engine::causes::RootCause;

const PAGE: &str = include_str!("../docs/guides/troubleshooting.md");

pub fn add_next_steps(causes: &mut [RootCause]) {
    for fault in causes.iter_mut().map(|cause| &mut cause.fault).filter(|fault| fault.next_step.is_none()) {
        fault.next_step = next_step(&fault.code);
    }
}

/// An entry is a row of three cells: its codes, what they mean, and what to do.
fn next_step(code: &str) -> Option<String> {
    let code = format!("`{code}`");
    PAGE.lines().find_map(|row| match row.split('|').collect::<Vec<_>>()[..] {
        ["", codes, _, advice, ""] if codes.contains(&code) => Some(without_links(advice.trim())),
        _ => None,
    })
}

/// Leaves `text` of each `[text](address)`.
pub fn without_links(markdown: &str) -> String {
    match markdown.split_once("](").and_then(|(start, end)| Some((start.rsplit_once('[')?, end.split_once(')')?.1))) {
        Some(((before, text), after)) => format!("{before}{text}{}", without_links(after)),
        None => markdown.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advice_of_an_entry_is_plain_text() {
        assert_eq!(without_links("[Put it](a.md#b) back, or [not](c.md)."), "Put it back, or not.");
        assert!(next_step("state-lost").is_some_and(|advice| advice.starts_with("Put it back")));
        assert_eq!(next_step("state"), None);
    }
}
