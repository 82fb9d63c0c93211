//! The command line: each submodule parses one command, calls a service and prints.

mod alias;
mod approve;
mod bootstrap;
mod call;
mod delegate;
mod demo;
mod events;
mod exec;
mod exec_warrant;
mod exit;
mod fence;
mod grant;
mod holder;
mod input;
mod keygen;
mod manual;
mod output;
mod policy;
mod policy_audit;
mod policy_check;
mod preflight;
mod prepare_node;
mod progress;
mod prove;
mod provision;
mod receipts;
mod register;
mod remote;
mod report;
mod revoke;
mod run;
mod serve;
mod status;
mod warrant;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use nix::sys::stat::{Mode, umask};
use tracing_subscriber::EnvFilter;

use exit::Outcome;

/// Fences OpenShell sandboxes with eBPF and checks Tenuo warrants before credentials are attached.
///
/// Exit status: 0 yes, 1 no (not ready, open, denied, invalid), 2 bad usage or configuration,
/// 3 could not find out.
#[derive(Parser)]
#[command(name = "tenuo-agent", version, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the whole story on this machine, with nothing else installed
    Demo(demo::Args),
    /// Install the agent as a systemd service, with its keys and configuration, or uninstall it
    Bootstrap(Box<bootstrap::Args>),
    /// Print the blocks that attach the middleware to an OpenShell gateway and its sandboxes
    Register(Box<register::Args>),
    /// Serve the warrant middleware to OpenShell, without privileges
    Serve(Box<serve::Args>),
    /// Write, sign and check the trust policy
    Policy(policy::Args),
    /// Revoke warrants, and with them all that was delegated from them
    Revoke(revoke::Args),
    /// Audit a receipt log offline
    Receipts(receipts::Args),
    /// Run the host agent: discovery, fences, audit, proofs and the middleware
    Run(run::Args),
    /// Check the agent's configuration
    #[command(subcommand)]
    Config(run::ConfigCommand),
    /// Show the sandboxes, their verdicts and their counters
    Status(output::Output),
    /// Judge whether a sandbox can reach a protected server without a warrant check, and sign the answer
    Prove(prove::ProveArgs),
    /// Check a proof's signature and freshness, and show what it claims
    Verify(prove::VerifyArgs),
    /// Fence a sandbox by hand; no daemon is needed
    #[command(subcommand)]
    Fence(fence::Command),
    /// Show bypass attempts, decisions and findings
    Events(events::Args),
    /// Write one HTML page that sums the events up for a security team
    Report(report::Args),
    /// Make a key for an issuer, an approver or a policy signer, and print its public key
    Keygen(keygen::Args),
    /// Mint or read a warrant
    #[command(subcommand)]
    Warrant(warrant::Command),
    /// Give a sandbox a warrant for a key that it makes itself
    Provision(provision::Args),
    /// Have one sandbox pass part of its warrant to another
    Delegate(delegate::Args),
    /// Review a call that waits for approval, and sign it
    Approve(approve::Args),
    /// Make one MCP call, and say whether it was allowed, denied or held
    Call(Box<call::Args>),
    /// Inside a sandbox: the task's key, its warrant and the signing proxy
    Holder(Box<holder::Args>),
    /// Check that this host can run OpenShell's sandboxes and the fence
    Preflight(preflight::Args),
    /// Print the completions for a shell
    Completions(manual::Completions),
    /// Write the man pages
    ManPages(manual::ManPages),
    /// In a Kubernetes pod: label the node with preflight's result, and enrol its key
    PrepareNode(prepare_node::Args),
    /// Run a command in an embedded sandbox, under an OpenShell policy
    Exec(Box<exec::Args>),
}

/// Runs the process's command line. No thread is started here, so a command may fork or unshare.
pub fn main() -> ExitCode {
    // What root makes, later runs trust. So others never get to write it, whatever the caller's mask.
    if nix::unistd::geteuid().is_root() {
        let others_write = Mode::S_IWGRP | Mode::S_IWOTH;
        umask(umask(others_write) | others_write);
    }
    let cli = Cli::parse_from(alias::arguments());
    tracing_subscriber::fmt()
        .with_env_filter(
            EnvFilter::try_from_env("TENUO_LOG").unwrap_or_else(|_| EnvFilter::new("error,tenuo_agent=info")),
        )
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .init();
    exit::finish(dispatch(cli.command))
}

fn dispatch(command: Command) -> Outcome {
    match command {
        Command::Bootstrap(args) => bootstrap::run(*args),
        Command::Register(args) => register::run(*args),
        Command::Serve(args) => serve::run(*args),
        Command::Policy(args) => policy::run(args),
        Command::Revoke(args) => revoke::run(args),
        Command::Receipts(args) => receipts::run(args),
        Command::Run(args) => run::run(args),
        Command::Config(command) => run::config(command),
        Command::Status(output) => status::run(output),
        Command::Prove(args) => prove::prove(args),
        Command::Verify(args) => prove::verify(args),
        Command::Fence(command) => fence::run(command),
        Command::Events(args) => events::run(args),
        Command::Report(args) => report::run(args),
        Command::Keygen(args) => keygen::run(args),
        Command::Warrant(command) => warrant::run(command),
        Command::Provision(args) => provision::run(args),
        Command::Delegate(args) => delegate::run(args),
        Command::Approve(args) => approve::run(args),
        Command::Call(args) => call::run(*args),
        Command::Holder(args) => holder::run(*args),
        Command::Preflight(args) => preflight::run(args),
        Command::Completions(args) => manual::completions(args),
        Command::ManPages(args) => manual::man_pages(args),
        Command::PrepareNode(args) => prepare_node::run(args),
        Command::Exec(args) => exec::run(*args),
        Command::Demo(args) => demo::run(args),
    }
}

/// Runs an asynchronous command on a runtime of its own.
fn block_on(command: impl Future<Output = Outcome>) -> Outcome {
    use exit::OrExit;
    let runtime = tokio::runtime::Runtime::new().or_unknown()?;
    let outcome = runtime.block_on(command);
    runtime.shutdown_background();
    outcome
}
