//! Chooses between `ptxas` and the driver's own compiler.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Once, OnceLock};
use std::time::Duration;

use frit_cache::Key;
use frit_kernel::{Kernel, Target};
use frit_runtime::{KernelReport, Loading};
use frit_types::{Error, Result, named_enum};

use crate::images;
use crate::printed::Printed;
use crate::ptxas::{self, Failure, Ptxas, Release};

named_enum! {
    /// The values of `FRIT_ASSEMBLER`.
    #[derive(Default)]
    pub enum AssemblerChoice {
        /// `ptxas` if it can serve, and otherwise the driver, with one notice.
        #[default]
        Auto = "auto",
        Ptxas = "ptxas",
        Driver = "driver",
    }
}

#[derive(Clone, Debug, Default)]
pub struct AssemblerSettings {
    pub choice: AssemblerChoice,
    /// `FRIT_PTXAS`. If it is given, no other is looked for.
    pub ptxas: Option<PathBuf>,
    /// The `nvidia` folders of NVIDIA's wheels. They are searched first, for `ptxas` and for libraries.
    pub wheels: Vec<PathBuf>,
    /// Makes it an error to replace a `ptxas` that was found but is unusable.
    pub strict: bool,
    /// How long `ptxas` may take over any kernel, in place of the usual limit.
    pub patience: Option<Duration>,
}

/// Prints and assembles kernels with no GPU present. That takes `ptxas`: where a device would turn to its driver, the
/// reports lack what only an assembler knows.
pub fn inspect(
    kernels: &[Kernel],
    target: &Target,
    settings: &AssemblerSettings,
    loading: &Loading,
) -> Result<Vec<KernelReport>> {
    let printed = Printed::new(kernels, target, loading)?;
    let mut resources = vec![None; kernels.len()];
    images::provide(&printed, &Assembler::new(settings.clone(), None), &loading.cache, |image| {
        match image.kernels.iter().find_map(|member| printed.edited(member.position)) {
            Some(_) => return Err(Error::Unsupported("only a real GPU can run edited PTX".into())),
            None => image.kernels.iter().for_each(|member| resources[member.position] = member.resources),
        }
        Ok(())
    })?;
    Ok(resources.into_iter().enumerate().map(|(i, resources)| printed.report(i, resources)).collect())
}

/// Names the `ptxas` that the settings lead to, or says why there is none.
pub fn find_ptxas(settings: &AssemblerSettings) -> Result<String> {
    Ok(Ptxas::find(settings, |_| Ok(()))?.to_string())
}

pub(crate) struct Assembler {
    settings: AssemblerSettings,
    /// The newest CUDA release that the driver supports, if there is a driver.
    driver: Option<Release>,
    ptxas: OnceLock<Ptxas>,
    identity: OnceLock<Key>,
    replaced: AtomicBool,
    pub recent: images::Recent,
}

impl Assembler {
    pub fn new(settings: AssemblerSettings, driver: Option<Release>) -> Self {
        let replaced = AtomicBool::new(settings.choice == AssemblerChoice::Driver);
        Self {
            settings,
            driver,
            ptxas: OnceLock::new(),
            identity: OnceLock::new(),
            replaced,
            recent: Default::default(),
        }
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
            self.driver
                .into_iter()
                .for_each(|driver| warn_of_faults(&format_args!("the driver (CUDA {driver})"), driver));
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
        if let (false, Some(driver)) = (self.replaced.swap(true, Ordering::Relaxed), self.driver) {
            eprintln!("frit: compiling with the driver (CUDA {driver}), which takes longer, because {error}");
            warn_of_faults(&format_args!("the driver (CUDA {driver})"), driver);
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
            _ => Ok(()),
        })?;
        warn_of_faults(&found, found.release);
        Ok(self.ptxas.get_or_init(|| found))
    }
}

/// Warns once of an assembler that is known to generate wrong code.
fn warn_of_faults(assembler: &dyn std::fmt::Display, release: Release) {
    static WARNING: Once = Once::new();
    if release.miscompiles() {
        WARNING.call_once(|| {
eprintln!("frit: {assembler} may give wrong results, since CUDA 12.0 to 12.6.2 miscompile some clamps; install the nvidia-cuda-nvcc-cu12 wheel, 12.6.85 or newer")
});
    }
}
