//! Prints the path of a tool, installing it first if need be.

use clap::Parser;
use lastcall_tests::Tool;

#[derive(Parser)]
struct Arguments {
    tool: Tool,
}

fn main() -> anyhow::Result<()> {
    println!("{}", Arguments::parse().tool.find()?.display());
    Ok(())
}
