//! Finds NVIDIA's assembler, and runs it.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fmt, fs, io};

use frit_runtime::CodeFile;
use frit_types::Error;

use crate::image::{Image, Member, Resources};
use crate::ptx::{Dialect, Entry};
use crate::release::Release;
use crate::settings::AssemblerSettings;
use crate::standby::{self, Standby};
use crate::tool;

/// A process is worth starting for this much PTX.
const BYTES_PER_PROCESS: usize = 4 << 10;
/// A process is taken to be stuck after this long, and a second more for each of so many bytes of PTX.
const PATIENCE: Duration = Duration::from_secs(45);
const BYTES_PER_SECOND: usize = 4 << 10;

/// A seventh of the assembler's time goes to faults on its fresh heap, unless the C library gives it huge pages.
const TUNABLES: (&str, &str) =
    ("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=33554432:glibc.malloc.mmap_threshold=33554432");

pub enum Failure {
    /// There is no `ptxas`.
    Absent,
    /// This one cannot serve this GPU, and the driver's compiler may. It holds the reason.
    Unusable(String),
    Other(Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Unusable(format!("ptxas cannot be given files in {}: {error}", env::temp_dir().display()))
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        const REMEDY: &str = "install the nvidia-cuda-nvcc wheel that suits the driver, or set FRIT_PTXAS";
        match failure {
            Failure::Absent => Self::Device(format!("no ptxas was found; {REMEDY}")),
            Failure::Unusable(reason) => Self::Device(format!("{reason}; {REMEDY}")),
            Failure::Other(error) => error,
        }
    }
}

#[derive(Clone)]
pub struct Ptxas {
    path: PathBuf,
    pub release: Release,
    patience: Option<Duration>,
}

impl fmt::Display for Ptxas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ptxas {} at {}", self.release, self.path.display())
    }
}

/// The files that may be `ptxas`, in the order in which they are tried.
pub fn candidates(settings: &AssemblerSettings) -> Vec<PathBuf> {
    settings.ptxas.clone().map(|path| vec![path]).unwrap_or_else(|| {
        let toolkit = env::var_os("CUDA_HOME").map(|home| Path::new(&home).join("bin"));
        let path = env::var_os("PATH").unwrap_or_default();
        let on_path = env::split_paths(&path).filter(|folder| folder.is_absolute());
        // The wheels for CUDA 13, and those for CUDA 12.
        let wheels = ["cu13/bin", "cuda_nvcc/bin"].map(|bin| settings.wheels.iter().map(move |root| root.join(bin)));
        let folders = wheels.into_iter().flatten().chain(toolkit).chain(on_path);
        folders.map(|folder| folder.join("ptxas")).filter(|path| path.is_file()).collect()
    })
}

impl Ptxas {
    /// The first that runs and that `accept` takes. If there is none, the failure is that of the first found.
    pub fn find(settings: &AssemblerSettings, accept: impl Fn(&Self) -> Result<(), Failure>) -> Result<Self, Failure> {
        let mut first_failure = None;
        for path in candidates(settings) {
            match Self::probe(path, settings.patience).and_then(|ptxas| accept(&ptxas).map(|()| ptxas)) {
                Ok(ptxas) => return Ok(ptxas),
                Err(failure) => first_failure = first_failure.or(Some(failure)),
            }
        }
        Err(first_failure.unwrap_or(Failure::Absent))
    }

    fn probe(path: PathBuf, patience: Option<Duration>) -> Result<Self, Failure> {
        let unusable = |reason: &dyn fmt::Display| Failure::Unusable(format!("{} {reason}", path.display()));
        let output = tool::run(Command::new(&path).arg("--version"), patience.unwrap_or(PATIENCE / 3));
        let (status, text) = output.map_err(|error| unusable(&format_args!("cannot be run as ptxas: {error}")))?;
        status.ok_or_else(|| unusable(&"timed out when it was asked for its version"))?;
        let release = text.split_once("release ").and_then(|(_, rest)| {
            let mut words = rest.lines().next()?.split(',');
            let (major, minor) = words.next()?.split_once('.')?;
            let build = words.next().and_then(|full| full.rsplit('.').next()?.trim().parse().ok());
            Some(Release { major: major.parse().ok()?, minor: minor.parse().ok()?, build })
        });
        Ok(Self { release: release.ok_or_else(|| unusable(&"does not give a version as ptxas does"))?, path, patience })
    }

    /// Assembles the entries for the architecture `gpu`, on as many processes as help.
    pub(crate) fn assemble(&self, dialect: Dialect, entries: &[Entry], gpu: &str) -> Result<Vec<Image>, Failure> {
        let sizes: Vec<usize> = entries.iter().map(|entry| entry.text.len()).collect();
        let processes =
            frit_workers::cores().min(entries.len()).min(sizes.iter().sum::<usize>().div_ceil(BYTES_PER_PROCESS));
        let assemble = |members: Vec<usize>| {
            let entries: Vec<&Entry> = members.into_iter().map(|i| &entries[i]).collect();
            self.run(&dialect.module(entries.iter().copied()), &entries, gpu, None)
        };
        frit_workers::map(balance(&sizes, processes), processes, assemble).into_iter().collect()
    }

    /// The one kernel of an eager op, if an assembler was standing by for it.
    pub(crate) fn assemble_eager(
        &self,
        dialect: Dialect,
        entry: &Entry,
        gpu: &str,
        standby: &Standby,
    ) -> Option<Image> {
        let text =
            Some(dialect.module([entry])).filter(|text| text.len() <= standby::MAX_BYTES && !entry.has_warpgroups)?;
        let (log, bytes) = standby.assemble(&text, self.command(gpu, standby::FILES.map(Path::new)))?;
        self.image(&[entry], &log, bytes, None).ok()
    }

    pub(crate) fn assemble_edited(&self, copy: &CodeFile, entry: &Entry, gpu: &str) -> Result<Image, Failure> {
        self.run(&copy.text, &[entry], gpu, Some(&copy.path))
    }

    /// Text from a user's `file` may be wrong in any way, and that is no reason to give up on this assembler.
    fn run(&self, text: &str, entries: &[&Entry], gpu: &str, file: Option<&Path>) -> Result<Image, Failure> {
        let folder = tempfile::Builder::new().prefix("frit-").tempdir()?;
        let (source, image) = (folder.path().join("kernels.ptx"), folder.path().join("kernels.cubin"));
        fs::write(&source, text)?;
        // Code that only one architecture can run says so, and the assembler must be told the same.
        let specific = format!("{gpu}a");
        let gpu = if text.contains(&format!(".target {specific}")) { &specific } else { gpu };
        let patience = self.patience.unwrap_or(PATIENCE + Duration::from_secs((text.len() / BYTES_PER_SECOND) as u64));
        let (status, log) = tool::run(&mut self.command(gpu, [&source, &image]), patience)
            .map_err(|error| Failure::Unusable(format!("{self} cannot be run: {error}")))?;
        let log = log.replace(&*source.to_string_lossy(), &file.unwrap_or(Path::new("kernels.ptx")).to_string_lossy());
        let failed = |how: fmt::Arguments| Failure::Other(Error::Device(format!("{self} {how}:\n{}", log.trim())));
        let remedy = "FRIT_ASSEMBLER=driver uses the driver's compiler instead";
        let status =
            status.ok_or_else(|| failed(format_args!("timed out after {} s ({remedy})", patience.as_secs())))?;
        if !status.success() {
            let diagnosis =
                log.lines().find_map(|line| self.diagnose(line.trim(), entries, gpu)).filter(|_| file.is_none());
            return Err(diagnosis.unwrap_or_else(|| failed(format_args!("failed ({status})"))));
        }
        self.image(entries, &log, fs::read(image)?, file)
    }

    fn command(&self, gpu: &str, [source, image]: [&Path; 2]) -> Command {
        let mut command = Command::new(&self.path);
        if env::var_os(TUNABLES.0).is_none() {
            command.env(TUNABLES.0, TUNABLES.1);
        }
        command.args(["--verbose", "--generate-line-info", "--gpu-name", gpu, "--output-file"]).args([image, source]);
        command
    }

    fn image(&self, entries: &[&Entry], log: &str, bytes: Vec<u8>, file: Option<&Path>) -> Result<Image, Failure> {
        let report = parse_report(log);
        let member = |&&Entry { position, ref name, .. }: &&Entry| match report.get(name.as_str()).copied() {
            None if file.is_none() => Err(Failure::Unusable(format!("{self} did not report on kernel {name}"))),
            resources => Ok(Member { position, symbol: name.clone(), resources }),
        };
        Ok(Image { kernels: entries.iter().map(member).collect::<Result<_, _>>()?, bytes })
    }

    /// The failures that something can be done about.
    fn diagnose(&self, line: &str, entries: &[&Entry], gpu: &str) -> Option<Failure> {
        let too_old = ["is not defined for option 'gpu-name'", "Unsupported .version", "Unsupported .target"];
        if too_old.iter().any(|sign| line.contains(sign)) {
            return Some(Failure::Unusable(format!("{self} does not know {gpu} ({line})")));
        }
        let is_over = ["uses too much", "Register allocation failed"].iter().any(|sign| line.contains(sign));
        let entry = entries.iter().find(|entry| is_over && line.contains(&format!("'{}'", entry.name)))?;
        Some(Failure::Other(Error::Oversized(entry.position, format!("{self} failed: {line}"))))
    }
}

/// Deals positions into groups of similar total size, largest first.
fn balance(sizes: &[usize], groups: usize) -> Vec<Vec<usize>> {
    let mut order: Vec<usize> = (0..sizes.len()).collect();
    order.sort_by_key(|&i| Reverse(sizes[i]));
    let mut groups = vec![(0, vec![]); groups];
    for i in order {
        let (total, members) = groups.iter_mut().min_by_key(|(total, _)| *total).expect("there is a group");
        *total += sizes[i];
        members.push(i);
    }
    groups.into_iter().map(|(_, members)| members).collect()
}

/// Reads the output of `--verbose`.
fn parse_report(log: &str) -> HashMap<&str, Resources> {
    let sections = log.split("Compiling entry function '").skip(1);
    let parsed = sections.filter_map(|section| {
        let number_before = |words: &str| section.split_once(words)?.0.split_whitespace().next_back()?.parse().ok();
        let (registers, local_bytes) = (number_before(" register")?, number_before(" bytes stack frame")?);
        Some((section.split_once('\'')?.0, Resources { registers: registers as u32, local_bytes }))
    });
    parsed.collect()
}
