//! A `ptxas` that is started before it is needed, and waits for its input.
//!
//! Starting takes it longer than assembling an eager op does, and eager ops come one after another. It has no file with a
//! name, so nothing is left of it if this process is killed. Whatever goes wrong, the caller starts one of its own.

use std::io::{self, Read, Seek, Write};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use crate::{lock, tool};

/// The paths that it must be given for its input and its output.
pub const FILES: [&str; 2] = ["/proc/self/fd/0", "/proc/self/fd/1"];
/// The most text, which a pipe takes without a reader.
pub const MAX_BYTES: usize = 60 << 10;
/// How long it waits for its input, and how long it may then take.
const PATIENCE: Duration = Duration::from_secs(1);

/// What it printed, and its output.
type Assembled = (String, Vec<u8>);
type Job = (String, Sender<Assembled>);

#[derive(Default)]
pub struct Standby(Mutex<Option<Sender<Job>>>);

impl Standby {
    /// Gives the text to the process that waits, if one does, and starts the `next`. All must have the same command.
    pub fn assemble(&self, text: &str, next: Command) -> Option<Assembled> {
        let ((sender, jobs), (reply, answer)) = (mpsc::channel(), mpsc::channel());
        let waiting = lock(&self.0).replace(sender);
        let is_taken = waiting.is_some_and(|waiting| waiting.send((text.into(), reply)).is_ok());
        let _ = thread::Builder::new().name("frit-ptxas".into()).spawn(move || serve(next, &jobs));
        is_taken.then(|| answer.recv().ok())?
    }
}

fn serve(mut command: Command, jobs: &Receiver<Job>) -> io::Result<()> {
    let (mut output, mut log) = (tempfile::tempfile()?, tempfile::tempfile()?);
    let mut child = command.stdin(Stdio::piped()).stdout(output.try_clone()?).stderr(log.try_clone()?).spawn()?;
    let (job, input) = (jobs.recv_timeout(PATIENCE).ok(), child.stdin.take());
    let is_given =
        job.as_ref().zip(input).is_some_and(|((text, _), mut input)| input.write_all(text.as_bytes()).is_ok());
    let status = tool::wait(&mut child, if is_given { PATIENCE } else { Duration::ZERO })?;
    if let Some((_, reply)) = job.filter(|_| is_given && status.is_some_and(|status| status.success())) {
        let mut bytes = Vec::new();
        log.rewind()?;
        output.read_to_end(&mut bytes)?;
        let _ = reply.send((io::read_to_string(log)?, bytes));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script, "sh"]).args(FILES);
        command
    }

    #[test]
    fn each_text_goes_to_the_process_that_the_last_one_started() {
        let (standby, copy) = (Standby::default(), r#"cat "$1" > "$2"; echo done >&2"#);
        assert_eq!(standby.assemble("first", shell(copy)), None);
        assert_eq!(standby.assemble("second", shell("exit 1")), Some(("done\n".into(), b"second".into())));
        assert_eq!(standby.assemble("third", shell("exec sleep 100")), None);
        assert_eq!(standby.assemble("fourth", shell(copy)), None);
    }
}
