//! Runs another program, for a limited time.

use std::io::{self, Read, Seek};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

/// The exit status, unless the program had to be killed, and all that it printed.
pub fn run(command: &mut Command, patience: Duration) -> io::Result<(Option<ExitStatus>, String)> {
    // A pipe would have to be read meanwhile, and would stay open for as long as any process that the program started.
    let mut log = tempfile::tempfile()?;
    let mut child = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?).spawn()?;
    let status = wait(&mut child, patience)?;
    let mut printed = Vec::new();
    log.rewind()?;
    log.read_to_end(&mut printed)?;
    Ok((status, String::from_utf8_lossy(&printed).into()))
}

/// Kills a process that takes too long.
pub fn wait(child: &mut Child, patience: Duration) -> io::Result<Option<ExitStatus>> {
    let start = Instant::now();
    loop {
        match child.try_wait()? {
            Some(status) => return Ok(Some(status)),
            None if start.elapsed() > patience => {
                child.kill()?;
                child.wait()?;
                return Ok(None);
            }
            None => thread::sleep((start.elapsed() / 64).clamp(Duration::from_micros(200), Duration::from_millis(50))),
        }
    }
}
