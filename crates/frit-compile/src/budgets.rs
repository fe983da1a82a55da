//! Shrinks what the code generator may use of a device, so that the small programs of tests take the
//! [fallbacks](frit_kernel::Fallback) that otherwise only large ones need.

use std::collections::BTreeMap;

use frit_kernel::{Kernel, Target};
use frit_types::named_enum;

named_enum! {
    pub enum Budget {
        /// Bytes of shared memory for a block, and of local memory for an array.
        Shared = "shared",
        Local = "local",
        /// For each thread of the largest block.
        Registers = "registers",
        Params = "params",
        BlockThreads = "threads",
        Processors = "processors",
        /// The largest index that may be computed in 32 bits.
        Index = "index",
        /// A kernel that defines more values is planned again, as if the assembler had found it too large.
        Values = "values",
        /// Attention with this many scores is streamed.
        Scores = "scores",
        /// A kernel with this many results may be loop nests.
        Nests = "nests",
    }
}

/// The fewest registers in which a thread can hold its share of one fragment of a matmul, of any type.
const LEAST_REGISTERS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Budgets(BTreeMap<Budget, usize>);

impl Budgets {
    /// Reads a list such as `shared=512,params=8`. Fails with a description of the valid ones.
    pub fn parse(text: &str) -> Result<Self, String> {
        let entry = |entry: &str| {
            let (name, amount) = entry.split_once('=')?;
            Some((Budget::from_name(name)?, amount.parse().ok()?))
        };
        let names: Vec<_> = Budget::ALL.iter().map(|budget| format!("{budget}=N")).collect();
        text.split(',').map(entry).collect::<Option<_>>().map(Self).ok_or(format!("lists of {}", names.join(", ")))
    }

    fn cap(&self, budget: Budget, amount: usize) -> usize {
        self.0.get(&budget).map_or(amount, |&most| most.min(amount))
    }

    /// What is planned for the result also runs on the target itself.
    pub fn shrink(&self, target: &Target) -> Target {
        let block_threads = self.cap(Budget::BlockThreads, target.max_block_threads as usize).next_power_of_two();
        let max_block_threads = (block_threads as u32).clamp(target.warp, target.max_block_threads);
        let registers = self.cap(Budget::Registers, target.thread_registers as usize).max(LEAST_REGISTERS) as u32;
        Target {
            shared_bytes: self.cap(Budget::Shared, target.shared_bytes),
            local_array_bytes: self.cap(Budget::Local, target.local_array_bytes),
            thread_registers: registers,
            processor_registers: target.processor_registers.min(registers * max_block_threads),
            max_params: self.cap(Budget::Params, target.max_params),
            max_block_threads,
            processors: self.cap(Budget::Processors, target.processors as usize).max(1) as u32,
            max_short_index: self.cap(Budget::Index, target.max_short_index),
            least_flash_scores: self.cap(Budget::Scores, target.least_flash_scores),
            least_nest_elements: self.cap(Budget::Nests, target.least_nest_elements).max(1),
            ..target.clone()
        }
    }

    pub fn allow(&self, kernel: &Kernel) -> bool {
        self.cap(Budget::Values, kernel.regs.len()) == kernel.regs.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn budgets_only_ever_shrink_a_target() {
        for target in [Target::nvidia(75), Target::nvidia(90), Target::cpu(8)] {
            assert_eq!(Budgets::default().shrink(&target), target);
            let shrunk = Budgets::parse("shared=512,params=1000000").unwrap().shrink(&target);
            assert_eq!(shrunk, Target { shared_bytes: 512, ..target });
        }
        assert!(Budgets::parse("stack=1").unwrap_err().contains("shared=N"));
    }
}
