//! Shell completion, for `kubectl-lastcall` itself and for `kubectl lastcall`.

use std::io::{Write, stdout};
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use crate::args::Args;
use crate::terminal::output::say;

/// kubectl completes a plugin's arguments by running a program of this name.
const KUBECTL_HOOK: &str = "kubectl_complete-lastcall";
/// The last line of an answer to kubectl: whether it should offer file names.
const OFFER_FILES: &str = ":0";
const OFFER_NO_FILES: &str = ":4";

pub fn print_script(shell: Shell) {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Args::command(), "kubectl-lastcall", &mut script);
    // The bash generator spells a name with a hyphen in two ways, and its script then matches nothing.
    let script =
        String::from_utf8_lossy(&script).replace("kubectl__subcmd__lastcall", "kubectl__lastcall");
    let _ = stdout().write_all(script.as_bytes());
}

/// Prints completions and returns `true` if this program was started as kubectl's hook.
pub fn answer_kubectl() -> bool {
    let mut words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    let is_hook = words.next().is_some_and(|program| Path::new(&program).ends_with(KUBECTL_HOOK));
    if is_hook {
        let offered = candidates(&words.collect::<Vec<_>>());
        offered.iter().for_each(say);
        say(if offered.is_empty() { OFFER_FILES } else { OFFER_NO_FILES });
    }
    is_hook
}

/// What the last of `words` could become.
fn candidates(words: &[String]) -> Vec<String> {
    let (typed, before) = words.split_last().map_or(("", words), |(last, rest)| (last, rest));
    let mut root = Args::command();
    root.build();
    let command = before.iter().find_map(|word| root.find_subcommand(word)).unwrap_or(&root);
    let awaits_value = command.get_opts().find(|option| {
        let spellings = [
            option.get_long().map(|long| format!("--{long}")),
            option.get_short().map(|short| format!("-{short}")),
        ];
        spellings.iter().flatten().any(|spelling| Some(spelling) == before.last())
    });
    let values = |arg: &clap::Arg| -> Vec<_> {
        arg.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect()
    };
    let mut all = if before.iter().any(|word| word == "--") {
        Vec::new()
    } else if let Some(option) = awaits_value {
        values(option)
    } else if typed.starts_with('-') {
        command.get_arguments().filter_map(|arg| Some(format!("--{}", arg.get_long()?))).collect()
    } else {
        let subcommands = command.get_subcommands().map(|command| command.get_name().to_owned());
        subcommands.chain(command.get_positionals().flat_map(values)).collect()
    };
    all.retain(|candidate| candidate.starts_with(typed));
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubectl_is_offered_commands_flags_and_values() {
        let cases: [(&str, &[&str]); 5] = [
            ("re", &["release", "remove"]),
            ("remove node-a --dry", &["--dry-run"]),
            ("audit -o ", &["text", "json", "yaml", "csv", "values"]),
            ("completion z", &["zsh"]),
            ("remove node-a -- --d", &[]),
        ];
        for (line, expected) in cases {
            let words: Vec<_> = line.split(' ').map(String::from).collect();
            assert_eq!(candidates(&words), expected, "{line}");
        }
    }
}
