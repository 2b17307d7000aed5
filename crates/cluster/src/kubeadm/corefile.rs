//! CoreDNS's configuration, which kubeadm writes and people edit.

/// Comments out what CoreDNS would refuse to start with, and restores what it no longer would.
pub fn fit_corefile(corefile: &str, rejected: &[&str], has_resolver: bool) -> String {
    const MARK: &str = "# off by orbiter: ";
    let mut open_blocks = 0;
    let fit = |line: &str| {
        let line = line.strip_prefix(MARK).unwrap_or(line);
        let words: Vec<_> = line.split_whitespace().collect();
        let is_off = open_blocks > 0
            || words.first().is_some_and(|directive| rejected.contains(directive))
            || (!has_resolver && words.starts_with(&["forward", ".", "/etc/resolv.conf"]));
        if !is_off {
            return line.to_owned();
        }
        open_blocks = (open_blocks + line.matches('{').count()).saturating_sub(line.matches('}').count());
        format!("{MARK}{line}")
    };
    corefile.split_inclusive('\n').map(fit).collect()
}
