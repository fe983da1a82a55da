//! Chooses between `ptxas` and the driver's own compiler.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use frit_cache::Key;
use frit_kernel::Target;
use frit_types::{Error, Result};

use crate::image::Recent;
use crate::ptxas::{self, Failure, Ptxas};
use crate::release::Release;
use crate::settings::{AssemblerChoice, AssemblerSettings};
use crate::standby::Standby;

/// Names the `ptxas` that the settings lead to, or says why there is none.
pub fn find_ptxas(settings: &AssemblerSettings) -> Result<String> {
    Ok(Ptxas::find(settings, |_| Ok(()))?.to_string())
}

pub(crate) struct Assembler {
    settings: AssemblerSettings,
    /// The newest CUDA release that the driver supports, if there is a driver.
    driver: Option<Release>,
    capability: Option<u32>,
    ptxas: OnceLock<Ptxas>,
    identity: OnceLock<Key>,
    replaced: AtomicBool,
    pub recent: Recent,
    pub standby: Standby,
}

impl Assembler {
    pub fn new(settings: AssemblerSettings, driver: Option<Release>, target: &Target) -> Self {
        let replaced = AtomicBool::new(settings.choice == AssemblerChoice::Driver);
        Self {
            settings,
            driver,
            capability: target.architecture.capability(),
            ptxas: OnceLock::new(),
            identity: OnceLock::new(),
            replaced,
            recent: Default::default(),
            standby: Default::default(),
        }
    }

    /// One that has none serves a single program.
    pub fn has_driver(&self) -> bool {
        self.driver.is_some()
    }

    pub fn is_replaced(&self) -> bool {
        self.replaced.load(Ordering::Relaxed)
    }

    /// Changes whenever another `ptxas` might be chosen. It is found without running any.
    pub fn identity(&self) -> Key {
        let stamp = |path: PathBuf| (path.metadata().ok().map(|file| (file.len(), file.modified().ok())), path);
        let stamps = || ptxas::candidates(&self.settings).into_iter().map(stamp).collect::<Vec<_>>();
        *self.identity.get_or_init(|| Key::of((stamps(), self.driver.map(|driver| driver.major))))
    }

    /// Does `job` with `ptxas`. `None` means that it is for the driver's compiler, as all later jobs will be.
    pub fn try_ptxas<T>(&self, job: impl FnOnce(&Ptxas) -> Result<T, Failure>) -> Result<Option<T>> {
        if self.is_replaced() {
            self.check_driver()?;
            return Ok(None);
        }
        let failure = match self.ptxas().and_then(job) {
            Ok(done) => return Ok(Some(done)),
            Err(failure) => failure,
        };
        let may_replace = match failure {
            Failure::Absent => true,
            Failure::Unusable(_) => !self.settings.strict,
            Failure::Other(_) => false,
        };
        let error = Error::from(failure);
        if !may_replace || self.settings.choice == AssemblerChoice::Ptxas {
            return Err(error);
        }
        if let Err(refusal) = self.check_driver() {
            return Err(Error::Device(format!("{error}; and {}", Error::from(refusal))));
        }
        if let (false, Some(driver)) = (self.replaced.swap(true, Ordering::Relaxed), self.driver) {
            eprintln!("frit: compiling with the driver (CUDA {driver}), which takes longer, because {error}");
        }
        Ok(None)
    }

    fn ptxas(&self) -> Result<&Ptxas, Failure> {
        if let Some(ptxas) = self.ptxas.get() {
            return Ok(ptxas);
        }
        // A driver loads machine code from any release with its own major version, or an earlier one.
        let found = Ptxas::find(&self.settings, |ptxas| match self.driver {
            Some(driver) if ptxas.release.major > driver.major => {
                Err(Failure::Unusable(format!("{ptxas} is too new for a driver of CUDA {driver}")))
            }
            _ => self.check(ptxas, ptxas.release),
        })?;
        Ok(self.ptxas.get_or_init(|| found))
    }

    fn check_driver(&self) -> Result<(), Failure> {
        self.driver.map_or(Ok(()), |driver| self.check(&format_args!("the driver (CUDA {driver})"), driver))
    }

    /// Refuses an assembler that is known to generate wrong code for this GPU.
    fn check(&self, assembler: &dyn Display, release: Release) -> Result<(), Failure> {
        match self.capability.filter(|&sm| release.miscompiles(sm)) {
            Some(sm) => Err(Failure::Unusable(format!(
                "{assembler} miscompiles some clamps for sm_{sm}, which takes a ptxas of 12.6.85 or newer \
                 (for a driver of CUDA 12, from nvidia-cuda-nvcc-cu12)"
            ))),
            None => Ok(()),
        }
    }
}
