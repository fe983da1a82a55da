//! The `frit` command, for those who build it with Cargo. The wheel's command is the same function.

fn main() -> std::process::ExitCode {
    frit::__private::command(std::env::args_os(), &frit::__private::Host::default()).into()
}
