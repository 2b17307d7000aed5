//! The runtime's programs, from a loopback mirror that is laid out like the projects' releases.

use orbiter_testkit::artifacts::Mirror;

use super::{catalog, check, empty_cache, failure};
use crate::Version;

#[tokio::test]
async fn each_program_comes_out_of_its_verified_release() {
    let (mirror, unused, (_folder, cache)) = (Mirror::start(), Mirror::start(), empty_cache());
    let spec = format!("mirrors: {{binaries: '{}', runtime: '{}'}}", unused.url(), mirror.url());
    let programs = catalog(&spec, "1.37.3").runtime();
    mirror.release_runtime("2.3.4", |program| program.as_bytes().to_vec());
    for program in &programs {
        let fetched = cache.fetch(program, &drop).await.unwrap();
        assert_eq!(std::fs::read_to_string(fetched.path).unwrap(), program.name());
    }
    assert_eq!((mirror.requests(), unused.requests()), (6, 0), "three files and their digests");

    let older = catalog(&spec, "1.35.9").runtime();
    assert!(failure(&cache, &older[0]).await.contains("404"));
}

#[test]
fn an_upgrade_takes_containerd_at_most_one_minor_on() {
    let minors = (32..=38).map(|minor| check("{}").0.containerd_for(Version::stop_in(minor)).0[1]);
    assert!(Vec::from_iter(minors).windows(2).all(|pair| (pair[0]..=pair[0] + 1).contains(&pair[1])));
}
