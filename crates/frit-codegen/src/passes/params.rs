//! Numbers from zero the parameters that pruning has left, in the order of their memories.

use frit_kernel::{Space, Target};

use super::Draft;

pub fn number_params(Draft { kernel, .. }: &mut Draft, target: &Target) {
    kernel.params = 0;
    for memory in kernel.mems.values_mut() {
        if let Space::Global { param, .. } = &mut memory.space {
            *param = kernel.params;
            kernel.params += 1;
        }
    }
    kernel.takes_table = kernel.param_words() > target.max_params;
}
