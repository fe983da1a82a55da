//! `FRIT_DUMP`: the text of every stage, in a folder for each program.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs, io};

use frit_ir::Program;
use frit_kernel::{Kernel, KernelId, Schedule};
use frit_runtime::Executable;
use frit_types::{Error, Result};

/// Changes whenever a reader of older dumps would misread a new one.
pub(crate) const FORMAT: u32 = 1;
pub(crate) const FORMAT_FILE: &str = "format";
pub(crate) const INPUT_FILE: &str = "00-input.ir";

/// A program's folder, or nowhere.
#[derive(Default)]
pub struct Dump(Option<PathBuf>);

/// What follows the number in the name of a program's folder.
pub(crate) fn folder_name(program: &Program) -> String {
    program.name.chars().take(64).map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect()
}

pub(crate) fn kernel_file(id: KernelId, kernel: &Kernel, ending: &str) -> String {
    format!("{id}-{}.{ending}", kernel.name)
}

impl Dump {
    /// Makes a new folder under `root`, with the input in it. Its number is the next that no other thread, process or
    /// earlier run has used for this name.
    pub fn create(root: Option<&Path>, input: &Program) -> Result<Self> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let Some(root) = root else { return Ok(Self(None)) };
        fs::create_dir_all(root).map_err(|error| failure(root, &error))?;
        loop {
            let folder = root.join(format!("{:04}-{}", NEXT.fetch_add(1, Ordering::Relaxed), folder_name(input)));
            match fs::create_dir(&folder) {
                Ok(()) => return Self::start(folder, input),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(failure(&folder, &error)),
            }
        }
    }

    /// A temporary folder that holds only the input. The program's constants may be private, so only this user can read
    /// it.
    pub fn reproducer(input: &Program) -> Result<PathBuf> {
        use std::os::unix::fs::PermissionsExt;
        let folder =
            tempfile::Builder::new().prefix("frit-fault-").permissions(fs::Permissions::from_mode(0o700)).tempdir();
        let folder = folder.map_err(|error| failure(&env::temp_dir(), &error))?.keep();
        Self::start(folder.clone(), input).map(|_| folder)
    }

    fn start(folder: PathBuf, input: &Program) -> Result<Self> {
        let dump = Self(Some(folder));
        dump.write(FORMAT_FILE, format_args!("frit dump {FORMAT}\nwritten by frit {}\n", env!("CARGO_PKG_VERSION")))?;
        dump.write(INPUT_FILE, format_args!("{input:#}"))?;
        Ok(dump)
    }

    pub fn is_wanted(&self) -> bool {
        self.0.is_some()
    }

    pub fn write(&self, file: &str, text: impl Display) -> Result<()> {
        let Some(folder) = &self.0 else { return Ok(()) };
        let path = folder.join(file);
        fs::write(&path, text.to_string()).map_err(|error| failure(&path, &error))
    }

    /// Writes the texts of a [`frit_codegen::Trace`], and removes the kernels of any earlier plan of the program.
    pub fn replace_plan(&self, texts: &[(String, String)]) -> Result<()> {
        let Some(folder) = &self.0 else { return Ok(()) };
        let files = fs::read_dir(folder).map_err(|error| failure(folder, &error))?.flatten().map(|entry| entry.path());
        let is_kernel = |path: &PathBuf| path.extension().is_some_and(|ending| ending == "kernel" || ending == "draft");
        let is_fault = |path: &PathBuf| path.file_prefix().is_some_and(|prefix| prefix == "fault");
        for stale in files.filter(|path| is_kernel(path) && !is_fault(path)) {
            fs::remove_file(&stale).map_err(|error| failure(&stale, &error))?;
        }
        texts.iter().try_for_each(|(file, text)| self.write(file, text))
    }

    pub fn write_schedule(&self, schedule: &Schedule) -> Result<()> {
        self.write("schedule.txt", schedule)?;
        schedule.kernels.iter().try_for_each(|(id, kernel)| self.write(&kernel_file(id, kernel, "kernel"), kernel))
    }

    pub fn write_code(&self, executable: &Executable) -> Result<()> {
        let ending = executable.pool().device().code_extension();
        let mut kernels = executable.schedule().kernels.iter().filter(|_| self.is_wanted());
        kernels.try_for_each(|(id, kernel)| self.write(&kernel_file(id, kernel, ending), executable.report(id)?.code))
    }
}

fn failure(path: &Path, error: &io::Error) -> Error {
    Error::Invalid(format!("FRIT_DUMP: cannot write {}: {error}", path.display()))
}
