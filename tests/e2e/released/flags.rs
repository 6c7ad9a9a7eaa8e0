//! Flags, and the environment variables that stand for them.

use lastcall_tests::{Output, run};
use tokio::process::Command;

use super::{list, program};

/// The arguments before `--help` are parsed, and their values checked.
async fn parse(command: &mut Command, arguments: &str) -> Output {
    run(command.args(arguments.split(' ')).arg("--help")).await
}

#[tokio::test]
async fn the_server_takes_every_released_flag_and_variable() {
    let server = || Command::new(program("lastcall"));
    for line in list("server-flags.txt") {
        let (variable, flag) = line.split_once(' ').unwrap();
        let (name, value) = flag.split_once('=').unwrap();

        let help = parse(server().env(variable, value), flag).await.success();

        let entry = help.split("\n      --").find(|entry| entry.contains(&format!("{variable}=")));
        let entry = format!("--{}", entry.unwrap_or_else(|| panic!("{variable} is not read")));
        assert!(entry.contains(name), "{variable} does not set {name}: {entry}");
    }
    for wrong in ["--no-such-flag", "--mode=no-such-mode"] {
        assert_eq!(parse(&mut server(), wrong).await.code, Some(2), "{wrong}");
    }
}

#[tokio::test]
async fn the_command_line_takes_every_released_command_and_flag() {
    let plugin = || Command::new(program("kubectl-lastcall"));
    for arguments in list("command-line-flags.txt") {
        let output = parse(&mut plugin(), &arguments).await;

        assert_eq!(output.code, Some(0), "{arguments}: {}", output.stderr);
    }
    for wrong in ["no-such-command", "clear --no-such-flag", "clear --ttl=never"] {
        assert_eq!(parse(&mut plugin(), wrong).await.code, Some(2), "{wrong}");
    }
}
