//! The middleware as the agent's child: it opens what it needs as root, and then gives root up for good.

use std::error::Error;
use std::ffi::OsString;
use std::fs;
use std::io::{self, BufRead, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::stat::Mode as FileMode;
use nix::unistd::{AccessFlags, access, fchownat};
use tokio_util::sync::CancellationToken;

use super::Config;
use super::child::{Health, Order, Report};
use crate::authority::gate::{Gate, Gating};
use crate::confine::{Access, Confinement, Grant, Profile, User};
use crate::fence::Mode;
use crate::middleware::{self, Server};
use crate::proof::store::Store;
use crate::proof::{Intake, Proof};
use crate::sys::locate::fd_path;
use crate::trouble::Trouble;
use crate::userfile::folder_of;
use crate::{audit, keys};

type Failure = Box<dyn Error + Send + Sync>;

/// How often the agent is told our readiness and metrics.
const HEALTH: Duration = Duration::from_millis(250);
/// What it takes to reach a Valkey by name, over TLS.
pub(super) const SYSTEM_FILES: [&str; 7] = [
    "/etc/hosts",
    "/etc/resolv.conf",
    "/etc/nsswitch.conf",
    "/etc/ssl/certs",
    "/etc/pki/tls/certs",
    "/etc/pki/ca-trust",
    "/usr/share/ca-certificates",
];

/// Serves until the agent closes our stdin, as its death does too. The caller must have one thread.
pub fn run(config: Config, state_dir: &Path) -> Result<(), Failure> {
    let options = config.middleware.clone().ok_or("the configuration has no [middleware]")?;
    // The child of an agent that was killed may still be finishing its calls, with the port and the logs.
    let turn = fs::OpenOptions::new()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(state_dir.join("middleware.lock"))?;
    turn.lock()?;
    let listener = middleware::bind(options.listen, "listen")?;
    let mut settings = options.config(state_dir)?;
    confine(&mut settings.authority, config.middleware_user()?)?;

    let gate = Gate::new();
    let intake = Intake::new(&gate, Arc::new(Store::claim(&settings.authority.receipt_log)?), config.gate);
    settings.authority.gating = if config.mode == Mode::Audit { Gating::Audit } else { Gating::On(gate) };
    let stop = CancellationToken::new();
    let stopper = stop.clone().drop_guard();
    std::thread::spawn(move || {
        obey(intake);
        drop(stopper);
    });
    let (reports, outbox) = mpsc::sync_channel(4096);
    let speaker = std::thread::spawn(move || speak(&outbox));

    let served = tokio::runtime::Runtime::new()?.block_on(async move {
        let mut server = Server::open(settings).await?;
        let events = reports.clone();
        let decisions = audit::Decisions::start(move |event| drop(events.send(Report::Event(event.into()))))?;
        server.observe(move |decision| decisions.note(decision));
        let (readiness, metrics) = (server.readiness().clone(), server.metrics().clone());
        let signer = keys::to_hex(server.authority().receipt_signer());
        tracing::info!(
            "the middleware is listening on {}; receipts are signed by {signer}",
            listener.local_addr()?
        );
        let report_until_stopped = async move {
            while !stop.is_cancelled() {
                let health =
                    Health { is_running: true, problem: readiness.check().err(), metrics: metrics.text() };
                let _ = reports.try_send(Report::Health(health));
                stop.run_until_cancelled(tokio::time::sleep(HEALTH)).await;
            }
        };
        Ok(server.serve(tokio::net::TcpListener::from_std(listener)?, None, report_until_stopped).await?)
    });
    let _ = speaker.join();
    served
}

fn confine(settings: &mut crate::authority::Settings, user: User) -> Result<(), Failure> {
    let owned = [settings.state_dir.clone(), folder_of(&settings.receipt_log).into()];
    for dir in &owned {
        give(dir, user, settings)
            .map_err(|error| format!("cannot give {} to the middleware: {error}", dir.display()))?;
    }
    // A key that was placed elsewhere is read now, while we may. In its own folders, it could be a link.
    if !owned.iter().any(|dir| settings.receipt_key.starts_with(dir)) {
        settings.opened_receipt_key = Some(keys::read_or_create_secret(&settings.receipt_key)?);
    }
    // From inside the policy's folder, those above it need not be open to the user.
    let policy = settings.policy.path.clone();
    std::env::set_current_dir(folder_of(&policy))?;
    settings.policy.path = Path::new(".").join(policy.file_name().unwrap_or_default());

    confinement(user, &owned).apply()?;

    let reachable = [(&settings.policy.path, &policy), (&owned[0], &owned[0]), (&owned[1], &owned[1])];
    match reachable.into_iter().find(|(path, _)| access(*path, AccessFlags::R_OK).is_err()) {
        Some((_, shown)) => Err(format!(
            "the middleware runs as uid {}, which cannot reach {}; move it to a folder of its own, and let others read both",
            user.uid,
            shown.display()
        )
        .into()),
        None => Ok(()),
    }
}

/// What the child may still do: read the current folder, which holds the trust policy, and write its own.
pub fn confinement(user: User, owned: &[PathBuf]) -> Confinement {
    let readable = SYSTEM_FILES.into_iter().filter(|path| Path::new(path).exists()).chain(["."]);
    let grants = readable.map(|path| Grant::new(path, Access::Read));
    let grants = grants.chain(owned.iter().map(|dir| Grant::new(dir, Access::Write))).collect();
    Confinement { user, grants, profile: Profile::Service }
}

/// Hands over a folder that holds nothing but the middleware's files, which `serve` may have made as root.
fn give(dir: &Path, user: User, settings: &crate::authority::Settings) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o750).create(dir)?;
    let stem = settings.receipt_log.file_stem().unwrap_or_default().as_encoded_bytes();
    let is_ours = |entry: &fs::DirEntry| {
        let name = entry.file_name();
        // A crash leaves a temporary file, and a volume of its own has `lost+found`.
        (name == "proofs" || name == "lost+found" || entry.path() == settings.receipt_key)
            || [stem, b".tmp"].iter().any(|start| name.as_encoded_bytes().starts_with(start))
    };
    let is_default = dir.parent() == settings.state_dir.parent();
    if !is_default && !fs::read_dir(dir)?.flatten().all(|entry| is_ours(&entry)) {
        return Err(io::Error::other("it holds other files; give receipt_log a folder of its own"));
    }
    // An earlier child could have left links, or still be making them. So each step starts from an open
    // folder, and follows none.
    let mut left = vec![(Rc::new(fs::File::open(dir)?), OsString::from("."))];
    while let Some((folder, name)) = left.pop() {
        let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let file = fs::File::from(openat(&*folder, &*name, flags, FileMode::empty())?);
        let about = file.metadata()?;
        // A file with a second name could be someone else's.
        if about.is_dir() || about.nlink() == 1 {
            fchownat(&file, "", Some(user.uid.into()), Some(user.gid.into()), AtFlags::AT_EMPTY_PATH)?;
        }
        if about.is_dir() {
            let (entries, file) = (fs::read_dir(fd_path(&file))?, Rc::new(file));
            left.extend(entries.flatten().map(|entry| (file.clone(), entry.file_name())));
        }
    }
    Ok(())
}

fn obey(mut intake: Intake) {
    let (mut trouble, mut unstored, mut in_force) =
        (Trouble::new("storing proofs"), Vec::<Arc<Proof>>::new(), Vec::new());
    for order in io::stdin().lock().lines().map_while(|line| serde_json::from_str::<Order>(&line.ok()?).ok())
    {
        let is_changed = order.in_force.is_some() || !unstored.is_empty();
        in_force = order.in_force.unwrap_or(in_force);
        if is_changed {
            // What is withdrawn goes at once, before the disk is waited for.
            intake.put_in_force(&in_force);
            unstored.extend(order.new);
            unstored.retain(|proof| {
                in_force.contains(&proof.seal.claims_hash) && {
                    trouble.report(&intake.learn(proof));
                    trouble.is_failing()
                }
            });
            intake.put_in_force(&in_force);
        }
        intake.renew();
    }
}

fn speak(reports: &mpsc::Receiver<Report>) -> io::Result<()> {
    let mut agent = BufWriter::new(io::stdout().lock());
    while let Ok(first) = reports.recv() {
        for report in std::iter::once(first).chain(reports.try_iter()) {
            serde_json::to_writer(&mut agent, &report)?;
            agent.write_all(b"\n")?;
        }
        agent.flush()?;
    }
    Ok(())
}
