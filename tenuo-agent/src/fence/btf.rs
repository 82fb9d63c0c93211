//! Finds the offsets of a few kernel fields in the kernel's BTF.
//!
//! Rust programs get no CO-RE relocations, and aya keeps the members of BTF structures private.

use std::io;

use tenuo_ebpf::Offsets;

use super::error::{Context, Result};

const PATH: &str = "/sys/kernel/btf/vmlinux";
const STRUCT: u32 = 4;
const UNION: u32 = 5;

pub fn offsets() -> Result<Offsets> {
    let action = || format!("read the kernel's BTF at {PATH} (it needs CONFIG_DEBUG_INFO_BTF=y)");
    let bytes = std::fs::read(PATH).context(action)?;
    let btf = Btf::parse(&bytes).ok_or(io::Error::from(io::ErrorKind::InvalidData)).context(action)?;
    let at = |structure: &str, path: &[&str]| {
        let missing = || io::Error::other(format!("it has no {structure}.{}", path.join(".")));
        btf.offset(structure, path).ok_or_else(missing).context(action)
    };
    Ok(Offsets {
        task_mm: at("task_struct", &["mm"])?,
        task_start: at("task_struct", &["start_time"])?,
        task_execs: at("task_struct", &["self_exec_id"])?,
        mm_exe_file: at("mm_struct", &["exe_file"])?,
        file_mnt: at("file", &["f_path", "mnt"])?,
        file_dentry: at("file", &["f_path", "dentry"])?,
        dentry_parent: at("dentry", &["d_parent"])?,
        dentry_name: at("dentry", &["d_name", "name"])?,
        mount_mnt: at("mount", &["mnt"])?,
        mount_root: at("mount", &["mnt", "mnt_root"])?,
        mount_parent: at("mount", &["mnt_parent"])?,
        mount_point: at("mount", &["mnt_mountpoint"])?,
        skb_dev: at("sk_buff", &["dev"])?,
        dev_net: at("net_device", &["nd_net"])?,
        net_cookie: at("net", &["net_cookie"])?,
    })
}

struct Btf<'a> {
    /// The record of each type; the first has id 1.
    types: Vec<&'a [u8]>,
    structures: Vec<&'a [u8]>,
    strings: &'a [u8],
}

impl<'a> Btf<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let body = bytes.get(word(bytes, 1)? as usize..)?;
        let section = |at| body.get(word(bytes, at)? as usize..)?.get(..word(bytes, at + 1)? as usize);
        let mut btf = Self { types: Vec::new(), structures: Vec::new(), strings: section(4)? };
        let mut rest = section(2)?;
        while let Some(info) = word(rest, 1) {
            let members = (info & 0xffff) as usize;
            let extra = match kind(info) {
                1 | 14 | 17 => 4,
                3 => 12,
                STRUCT | UNION | 15 | 19 => 12 * members,
                6 | 13 => 8 * members,
                _ => 0,
            };
            let record;
            (record, rest) = rest.split_at_checked(12 + extra)?;
            btf.types.push(record);
            if kind(info) == STRUCT {
                btf.structures.push(record);
            }
        }
        Some(btf)
    }

    fn offset(&self, structure: &str, path: &[&str]) -> Option<u16> {
        let mut named = self.structures.iter().filter(|record| self.is_named(record, structure));
        named.find_map(|record| self.offset_in(record, path))?.try_into().ok()
    }

    /// Looks through anonymous members too, as C does.
    fn offset_in(&self, record: &[u8], path: &[&str]) -> Option<u32> {
        let Some((name, rest)) = path.split_first() else { return Some(0) };
        let by_id = |id: u32| self.types.get((id as usize).checked_sub(1)?);
        match kind(word(record, 1)?) {
            STRUCT | UNION => record[12..].chunks(12).find_map(|member| {
                let is_anonymous = word(member, 0)? == 0;
                let path = if is_anonymous { path } else { self.is_named(member, name).then_some(rest)? };
                Some((word(member, 2)? & 0xff_ffff) / 8 + self.offset_in(by_id(word(member, 1)?)?, path)?)
            }),
            // A typedef, volatile or const.
            8..=10 => self.offset_in(by_id(word(record, 2)?)?, path),
            _ => None,
        }
    }

    fn is_named(&self, record: &[u8], name: &str) -> bool {
        let text =
            word(record, 0).and_then(|at| self.strings.get(at as usize..)?.strip_prefix(name.as_bytes()));
        matches!(text, Some([0, ..]))
    }
}

fn kind(info: u32) -> u32 {
    info >> 24 & 0x1f
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    match bytes.get(index * 4..)? {
        &[a, b, c, d, ..] => Some(u32::from_ne_bytes([a, b, c, d])),
        _ => None,
    }
}
