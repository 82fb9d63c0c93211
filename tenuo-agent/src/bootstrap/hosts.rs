//! Gives the host the name that OpenShell's containers have for it.
//!
//! The gateway and its supervisors share one address for the middleware. The gateway calls it before it has
//! made the containers' bridge, and a 0.0.x supervisor cannot reach the host's loopback, so only a name suits both.

use std::io;

use super::{Error, HOST_NAME, Step};
use crate::userfile::FileError;

const PATH: &str = "/etc/hosts";

pub fn add() -> Result<Option<Step>, Error> {
    Ok(with_name(&read()?).map(|text| edit(text, "add")))
}

pub fn forget() -> Result<Option<Step>, Error> {
    Ok(without_our_line(&read()?).map(|text| edit(text, "forget")))
}

fn read() -> Result<Vec<u8>, FileError> {
    match std::fs::read(PATH) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        result => result.map_err(|source| FileError::Read { path: PATH.into(), source }),
    }
}

fn edit(contents: Vec<u8>, verb: &str) -> Step {
    Step::Edit { path: PATH.into(), contents, purpose: format!("{verb} {HOST_NAME}") }
}

fn our_line() -> String {
    format!("127.0.0.1 {HOST_NAME} # tenuo-agent\n")
}

fn with_name(hosts: &[u8]) -> Option<Vec<u8>> {
    let text = String::from_utf8_lossy(hosts);
    let mut words = text.lines().filter_map(|line| line.split('#').next()).flat_map(str::split_whitespace);
    let gap = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
    (!words.any(|word| word.eq_ignore_ascii_case(HOST_NAME)))
        .then(|| [hosts, gap.as_bytes(), our_line().as_bytes()].concat())
}

fn without_our_line(hosts: &[u8]) -> Option<Vec<u8>> {
    let kept = hosts.split_inclusive(|&byte| byte == b'\n').filter(|line| *line != our_line().as_bytes());
    Some(kept.collect::<Vec<_>>().concat()).filter(|kept| kept != hosts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_line_comes_and_goes() {
        let before = b"127.0.0.1 localhost\r\n# caf\xe9 10.0.0.1 host.openshell.internal\n";
        let added = with_name(before).unwrap();
        assert_eq!(with_name(&added), None);
        assert_eq!(without_our_line(&added).unwrap(), before);
        assert!(with_name(b"::1 localhost").unwrap().starts_with(b"::1 localhost\n127.0.0.1 "));

        let theirs = b"10.0.0.1\tbox Host.OpenShell.Internal\n";
        assert_eq!((with_name(theirs), without_our_line(theirs)), (None, None));
    }
}
