//! Checks a log offline, in flat memory, with its signatures spread over all cores.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rayon::prelude::*;
use serde::Serialize;
use tenuo::PublicKey;
use tenuo::receipt::Outcome;

use super::checkpoint::Checkpoint;
use super::entry::{BadEntry, Entry, Hash, MAX_LINE_BYTES, Payload, is_torn};
use super::{COUNTS, Label, ReceiptError, files};
use crate::{keys, statefile};

const BATCH_BYTES: usize = 512 << 10;

/// What to verify.
#[derive(Clone, Default)]
pub struct Verification {
    /// The live file. Its full segments, key and checkpoints are found beside it.
    pub log: PathBuf,
    /// The key that must have signed every entry.
    pub signer: Option<PublicKey>,
    /// Checkpoints that were kept elsewhere.
    pub checkpoints: Vec<PathBuf>,
    /// Accept a log whose earlier entries were archived, or in which an SDK started new chains.
    pub partial: bool,
    /// Checks the proofs that receipts name.
    pub voucher: Option<Voucher>,
}

/// Given a proof's hash, says which sandbox it is about and whether it lets a call through, or what is wrong.
pub type Voucher = Arc<dyn Fn(&str) -> Result<(String, bool), String> + Send + Sync>;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub valid: bool,
    /// The entries before the first fault.
    pub entries: u64,
    pub allowed: u64,
    /// Allowed calls whose proof was found, genuine and good enough.
    pub proven: u64,
    /// Allowed calls that needed no proof, by exemption or in audit mode.
    pub unproven: u64,
    pub denied: u64,
    /// Denials that appear only in signed counts.
    pub counted_denials: u64,
    pub results: u64,
    pub signer_key: Option<String>,
    /// Whether the signer was given, and not taken from the log's own folder.
    pub signer_pinned: bool,
    pub last_receipt_hash: Option<String>,
    pub checkpoints: usize,
    /// How often an SDK's log started a new chain.
    pub chain_restarts: u64,
    /// The last line is unfinished, as after a crash or during a write, and was left out.
    pub torn_tail: bool,
    pub fault: Option<Fault>,
}

/// The first thing that is wrong.
#[derive(Debug, Serialize)]
pub struct Fault {
    pub file: PathBuf,
    pub line: Option<u64>,
    pub problem: String,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(", line {line}")).unwrap_or_default();
        write!(f, "{}{line}: {}", self.file.display(), self.problem)
    }
}

/// Where an entry stands.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    pub file: &'a Path,
    pub line: u64,
}

impl Verification {
    /// Verifies the log. Each good entry goes through `prepare`, on any core, and then to `visit`, in
    /// order, which may end the run early.
    pub fn run<T: Send>(
        &self,
        prepare: impl Fn(Place<'_>, &Entry) -> T + Sync,
        mut visit: impl FnMut(T) -> ControlFlow<()>,
    ) -> Result<Report, ReceiptError> {
        // Checkpoints first and the live file second, so that a running writer cannot get ahead.
        let mut walk = self.start()?;
        let live = File::open(&self.log).map_err(files::read_error(&self.log))?;
        let inode = |file: &File| file.metadata().ok().map(|it| it.ino());
        for path in files::segments(&self.log)? {
            let segment = File::open(&path).map_err(files::read_error(&path))?;
            if inode(&segment) == inode(&live) {
                break;
            }
            if walk.file(&path, segment, false, &prepare, &mut visit)?.is_break() {
                return Ok(walk.finish(false));
            }
        }
        let whole = walk.file(&self.log, live, true, &prepare, &mut visit)?.is_continue();
        Ok(walk.finish(whole))
    }

    fn start(&self) -> Result<Walk, ReceiptError> {
        if !self.log.exists() {
            return Err(ReceiptError::NoLog(self.log.clone()));
        }
        let beside = Some(files::public_key(&self.log)).filter(|path| self.signer.is_none() && path.exists());
        let signer = self.signer.clone().or(beside.as_deref().map(keys::read_public).transpose()?);
        let own = Some(files::checkpoint(&self.log)).filter(|path| path.exists());
        let mut checkpoints = HashMap::<_, Vec<_>>::new();
        for path in self.checkpoints.iter().cloned().chain(own).chain(files::unmet_checkpoints(&self.log)?) {
            let missing = || files::read_error(&path)(std::io::ErrorKind::NotFound.into());
            let checkpoint: Checkpoint = statefile::read(&path)?.ok_or_else(missing)?;
            checkpoints.entry(checkpoint.receipt_hash).or_default().push((path, checkpoint));
        }
        let report = Report { signer_pinned: self.signer.is_some(), ..Report::default() };
        Ok(Walk {
            voucher: self.voucher.clone(),
            vouched: HashMap::new(),
            signer,
            previous: None,
            partial: self.partial,
            checkpoints,
            met: Vec::new(),
            report,
        })
    }
}

struct Walk {
    voucher: Option<Voucher>,
    vouched: HashMap<String, (String, bool)>,
    signer: Option<PublicKey>,
    previous: Option<Hash>,
    partial: bool,
    /// Those whose entry has not been seen yet.
    checkpoints: HashMap<Hash, Vec<(PathBuf, Checkpoint)>>,
    met: Vec<(PathBuf, Checkpoint)>,
    report: Report,
}

impl Walk {
    fn file<T: Send>(
        &mut self,
        path: &Path,
        file: File,
        may_be_torn: bool,
        prepare: &(impl Fn(Place<'_>, &Entry) -> T + Sync),
        visit: &mut impl FnMut(T) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, ReceiptError> {
        let mut lines = Lines { reader: BufReader::with_capacity(1 << 16, file), number: 0, ended: false };
        let mut next = lines.batch();
        loop {
            let batch = next.map_err(files::read_error(path))?;
            if batch.is_empty() {
                return Ok(ControlFlow::Continue(()));
            }
            let read = |line: &Line| {
                let entry = Entry::read(&line.text)?;
                Ok((prepare(Place { file: path, line: line.number }, &entry), entry))
            };
            let entries: Vec<_>;
            (next, entries) = rayon::join(|| lines.batch(), || batch.par_iter().map(read).collect());
            for (line, read) in batch.iter().zip(entries) {
                let problem = match read {
                    Err(BadEntry::Form) if line.unfinished && may_be_torn && is_torn(&line.text) => {
                        self.report.torn_tail = true;
                        continue;
                    }
                    Err(bad) => bad.to_string(),
                    Ok((prepared, entry)) => {
                        match self.bind(&entry).and_then(|()| Ok(self.accept(&entry)?)) {
                            Err(problem) => problem,
                            Ok(()) if visit(prepared).is_continue() => continue,
                            Ok(()) => return Ok(ControlFlow::Break(())),
                        }
                    }
                };
                self.report.fault = Some(Fault { file: path.into(), line: Some(line.number), problem });
                return Ok(ControlFlow::Break(()));
            }
        }
    }

    /// Checks that the proof which a receipt names is about its sandbox, and bears out an allow.
    fn bind(&mut self, entry: &Entry) -> Result<(), String> {
        let label = entry.label();
        let (Some(proof), Some(voucher)) = (label.get(Label::PROOF), &self.voucher) else { return Ok(()) };
        let is_allowed = matches!(&entry.payload, Payload::Decision(it) if it.outcome == Outcome::Allow);
        if matches!(&*proof, Label::EXEMPT | Label::AUDIT) {
            self.report.unproven += u64::from(is_allowed);
            return Ok(());
        }
        if !self.vouched.contains_key(&proof) {
            if self.vouched.len() >= 65_536 {
                self.vouched.clear();
            }
            self.vouched.insert(proof.clone(), voucher(&proof)?);
        }
        let (sandbox, admits) = &self.vouched[&proof];
        if label.get(Label::SANDBOX).as_ref() != Some(sandbox) {
            return Err("its proof is about another sandbox".into());
        }
        if is_allowed && !admits {
            return Err("it allows a call under a proof that is not closed".into());
        }
        self.report.proven += u64::from(is_allowed);
        Ok(())
    }

    fn accept(&mut self, entry: &Entry) -> Result<(), &'static str> {
        if *self.signer.get_or_insert_with(|| entry.signer.clone()) != entry.signer {
            return Err("it is signed by another key");
        }
        match (self.previous, entry.previous()) {
            (None, Some(_)) if !self.partial => {
                return Err("the entries before it are missing; if they were archived, add --partial");
            }
            // Tenuo's SDKs start a new chain each time that their process starts. We never do.
            (Some(_), None) if entry.sequence().is_none() => {
                if !self.partial {
                    return Err(
                        "a new chain starts here, so entries before it may be missing; to accept that, add --partial",
                    );
                }
                self.report.chain_restarts += 1;
            }
            (Some(previous), link) if link != Some(previous) => {
                return Err("it does not follow the entry before it: entries were removed, added or moved");
            }
            _ => {}
        }
        self.previous = Some(entry.hash);
        self.met.extend(self.checkpoints.remove(&entry.hash).into_iter().flatten());
        let report = &mut self.report;
        report.entries += 1;
        match &entry.payload {
            Payload::Result(_) => report.results += 1,
            Payload::Decision(it) if it.outcome == Outcome::Allow => report.allowed += 1,
            Payload::Decision(it) if it.action == COUNTS => {
                report.counted_denials =
                    entry.label().counts().fold(report.counted_denials, |sum, (_, n)| sum.saturating_add(n));
            }
            Payload::Decision(_) => report.denied += 1,
        }
        Ok(())
    }

    fn finish(self, read_to_end: bool) -> Report {
        let mut report = self.report;
        let unmet = self.checkpoints.into_values().flatten().map(|checkpoint| (checkpoint, false));
        for ((file, checkpoint), met) in self.met.into_iter().map(|it| (it, true)).chain(unmet) {
            let signed =
                checkpoint.signer().is_some_and(|key| self.signer.as_ref().is_none_or(|it| *it == key));
            let problem = if !signed {
                "this checkpoint is not signed by the log's key".into()
            } else if met {
                report.checkpoints += 1;
                continue;
            } else if read_to_end {
                format!(
                    "the log lacks entry {} of this checkpoint: it was cut or replaced",
                    checkpoint.sequence
                )
            } else {
                continue;
            };
            report.fault.get_or_insert(Fault { file, line: None, problem });
        }
        report.valid = report.fault.is_none();
        report.signer_key = self.signer.as_ref().map(keys::to_hex);
        report.last_receipt_hash = self.previous.map(const_hex::encode);
        report
    }
}

struct Lines {
    reader: BufReader<File>,
    number: u64,
    ended: bool,
}

struct Line {
    number: u64,
    text: Vec<u8>,
    unfinished: bool,
}

impl Lines {
    /// The next lines that are not blank.
    fn batch(&mut self) -> std::io::Result<Vec<Line>> {
        let (mut batch, mut bytes, mut raw) = (Vec::new(), 0, Vec::new());
        while !self.ended && bytes < BATCH_BYTES {
            raw.clear();
            let read = self.reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut raw)?;
            self.number += 1;
            self.ended = !raw.ends_with(b"\n") && (read as u64) < MAX_LINE_BYTES;
            let text = raw.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&raw).trim_ascii();
            if !text.is_empty() {
                bytes += read.max(size_of::<Entry>());
                batch.push(Line { number: self.number, text: text.into(), unfinished: self.ended });
            }
        }
        Ok(batch)
    }
}
