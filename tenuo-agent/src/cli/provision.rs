//! `provision`

use super::exit::Outcome;
use super::grant::IssuerArgs;
use super::output::Output;
use super::remote::RemoteArgs;
use super::warrant::Minted;
use crate::operator;

#[derive(clap::Args)]
pub struct Args {
    /// An OpenShell sandbox's name, or an embedded one's id
    #[arg(long, value_name = "NAME")]
    sandbox: String,
    #[command(flatten)]
    issuer: IssuerArgs,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    remote: RemoteArgs,
}

pub fn run(args: Args) -> Outcome {
    let issuer = args.issuer.load()?;
    super::block_on(async {
        let chain = operator::provision(&args.remote.reach(&args.sandbox), &issuer).await?;
        Minted::stored(&chain, "sandbox", &args.sandbox).print(args.output)
    })
}
