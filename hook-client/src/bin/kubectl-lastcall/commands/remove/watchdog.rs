//! The parent of the user's command, which stops it when the run says so, dies or is paused. It is
//! this same program, in a process group of its own, so it outlives whatever ends the run.

use std::ffi::OsString;
use std::io::{Read, stdin};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::terminal::output::note;

/// Under this name, the arguments are the milliseconds from SIGTERM to SIGKILL, and the command.
pub const NAME: &str = "lastcall-watch";
/// What the run writes to the watchdog's input, every second and to stop the command.
pub const ALIVE: u8 = b'.';
pub const STOP: u8 = b'!';
/// The command is then dead before its claim expires and another run may retry it.
const LONGEST_SILENCE: Duration = Duration::from_secs(12);
/// As a shell gives it.
const CANNOT_START: u8 = 126;

enum News {
    /// `None` once the run is dead.
    Said(Option<u8>),
    Ended(u8),
}

/// The command's exit code, if this process was started as a watchdog.
pub fn serve() -> Option<ExitCode> {
    let mut arguments = std::env::args_os();
    arguments.next().filter(|name| name == NAME)?;
    let grace = Duration::from_millis(arguments.next()?.to_str()?.parse().ok()?);
    let program = arguments.next()?;
    // Whoever kills the run by its name must not hit this process too.
    #[cfg(target_os = "linux")]
    let _ = std::ffi::CString::new(NAME).map(|name| nix::sys::prctl::set_name(&name));
    let code = watch(&program, arguments, grace).unwrap_or_else(|error| {
        note(format!("could not start {}: {error}", program.display()));
        CANNOT_START
    });
    Some(code.into())
}

fn watch(program: &OsString, arguments: std::env::ArgsOs, grace: Duration) -> std::io::Result<u8> {
    let mut child =
        Command::new(program).args(arguments).stdin(Stdio::null()).process_group(0).spawn()?;
    let group = Pid::from_raw(child.id().cast_signed());
    let (said, news) = mpsc::sync_channel(1);
    let ended = said.clone();
    std::thread::spawn(move || {
        let bytes = stdin().lock().bytes().map_while(Result::ok).map(Some);
        bytes.chain([None]).try_for_each(|byte| said.send(News::Said(byte)))
    });
    std::thread::spawn(move || {
        let code = child.wait().ok().and_then(|end| end.code().or(end.signal().map(|n| 128 + n)));
        ended.send(News::Ended(code.and_then(|code| code.try_into().ok()).unwrap_or(1)))
    });

    let (code, is_abandoned) = loop {
        match news.recv_timeout(LONGEST_SILENCE) {
            Ok(News::Said(Some(ALIVE))) => {}
            Ok(News::Ended(0)) => return Ok(0),
            Ok(News::Ended(code)) => break (Some(code), false),
            Ok(News::Said(Some(_))) => break (None, false),
            Ok(News::Said(None)) | Err(_) => break (None, true),
        }
    };
    let _ = killpg(group, Signal::SIGTERM);
    let deadline = Instant::now() + grace;
    let left = || deadline.saturating_duration_since(Instant::now());
    while code.is_none() && matches!(news.recv_timeout(left()), Ok(News::Said(_))) {}
    // Also when the leader has gone, since its children may ignore SIGTERM.
    let _ = killpg(group, Signal::SIGKILL);
    if is_abandoned {
        note("the run has died or is paused, so its command was stopped; the node stays closed");
    }
    // Never 0, whatever a command that was stopped says.
    Ok(code.unwrap_or(1))
}
