//! `delegate`

use super::exit::Outcome;
use super::grant::NarrowingArgs;
use super::output::Output;
use super::remote::RemoteArgs;
use super::warrant::Minted;
use crate::operator;

#[derive(clap::Args)]
pub struct Args {
    /// The sandbox that holds the warrant, and signs the new link
    #[arg(long, value_name = "NAME")]
    from_sandbox: String,
    /// The sandbox that gets the narrower warrant, in place of any that it has
    #[arg(long, value_name = "NAME")]
    to_sandbox: String,
    #[command(flatten)]
    narrowing: NarrowingArgs,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    remote: RemoteArgs,
}

pub fn run(args: Args) -> Outcome {
    let narrowing = args.narrowing.load()?;
    let (parent, child) = (args.remote.reach(&args.from_sandbox), args.remote.reach(&args.to_sandbox));
    super::block_on(async {
        let chain = operator::delegate(&parent, &child, &narrowing).await?;
        Minted::stored(&chain, "sandbox", child.name()).print(args.output)
    })
}
