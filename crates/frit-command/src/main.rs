//! The `frit` command, for those who build it with Cargo. The wheel's command is the same function.

fn main() -> std::process::ExitCode {
    frit_command::command(std::env::args_os(), &frit_command::Host::default()).into()
}
