//! Mount and Unix socket tables, read as bytes. procfs gives up on a whole table for one name that is not
//! UTF-8, and anyone can make such a name.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

pub struct Mount {
    /// `major:minor`
    pub device: String,
    /// The folder of the file system that is mounted.
    pub root: PathBuf,
    pub point: PathBuf,
    pub fs_type: String,
}

/// The mounts of the process or thread with this folder in `/proc`.
pub fn of(process: impl AsRef<Path>) -> io::Result<Vec<Mount>> {
    let parse = |line: &[u8]| {
        let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
        let [_, _, device, root, point, rest @ ..] = &fields[..] else { return None };
        let fs_type = rest.iter().skip_while(|&&field| field != b"-").nth(1)?;
        let text = |bytes| String::from_utf8_lossy(bytes).into();
        Some(Mount {
            device: text(device),
            root: unescape(root),
            point: unescape(point),
            fs_type: text(fs_type),
        })
    };
    Ok(std::fs::read(process.as_ref().join("mountinfo"))?
        .split(|&byte| byte == b'\n')
        .filter_map(parse)
        .collect())
}

/// The absolute paths that Unix sockets of the calling thread's network namespace are bound to.
pub fn bound_sockets() -> io::Result<Vec<PathBuf>> {
    let path = |line: &[u8]| {
        // The fields before the name are numbers, and an abstract name starts with `@`.
        let start = line.iter().position(|byte| b"/@.".contains(byte)).filter(|&at| line[at] == b'/')?;
        Some(OsString::from_vec(line[start..].into()).into())
    };
    Ok(std::fs::read("/proc/thread-self/net/unix")?.split(|&byte| byte == b'\n').filter_map(path).collect())
}

/// The kernel writes a space, a tab, a newline and a backslash in octal.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    loop {
        let byte;
        (byte, field) = match field {
            [b'\\', a @ b'0'..=b'3', b, c, rest @ ..] => ((a & 7) << 6 | (b & 7) << 3 | c & 7, rest),
            [first, rest @ ..] => (*first, rest),
            [] => return OsString::from_vec(bytes).into(),
        };
        bytes.push(byte);
    }
}
