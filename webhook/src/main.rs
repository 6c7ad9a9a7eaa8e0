use std::process::ExitCode;

fn main() -> ExitCode {
    lastcall::main()
}
