//! What the user has said about assemblers.

use std::path::PathBuf;
use std::time::Duration;

use frit_types::named_enum;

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
