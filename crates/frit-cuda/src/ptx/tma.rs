//! Copies of whole tiles, and their barriers. Each tensor map is an argument, which the launch fills in.

use frit_kernel::{Address, Mbarrier, TileCopy};

use super::control::takes_control_block;
use super::teams::SPINS_PER_POLL;
use super::{Class, Operand, Printer, emit};

impl Printer<'_> {
    pub(super) fn copy_tile(&mut self, TileCopy { to, from, start, barrier }: &TileCopy) {
        let number = self.maps.iter().position(|&map| map == from).expect("all maps are listed");
        let (to, barrier) = (self.address(*to), self.address(barrier.expect("the kernel is verified")));
        let start: Vec<String> = start.iter().rev().map(|&reg| self.register(reg).to_string()).collect();
        let (map, rank, start) = (self.fresh(Class::B64), start.len(), start.join(", "));
        emit!(self, "mov.b64 {map}, map{number}");
        emit!(self, "cvta.param.u64 {map}, {map}");
        let instruction = format!("cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes");
        let elected = self.elect();
        emit!(self, "@{elected} {instruction} {to}, [{map}, {{{start}}}], {barrier}");
    }

    /// Holds in one lane.
    fn elect(&mut self) -> Operand {
        let elected = self.fresh(Class::Pred);
        emit!(self, "elect.sync _|{elected}, -1");
        elected
    }

    pub(super) fn mbarrier(&mut self, address: Address, action: Mbarrier) {
        let address = self.address(address);
        let instruction = match action {
            Mbarrier::Init { arrivals } => format!("init.shared.b64 {address}, {arrivals}"),
            Mbarrier::Invalidate => format!("inval.shared.b64 {address}"),
            Mbarrier::Arrive { bytes: 0 } | Mbarrier::Signal => format!("arrive.shared.b64 _, {address}"),
            Mbarrier::Arrive { bytes } => format!("arrive.expect_tx.shared.b64 _, {address}, {bytes}"),
            Mbarrier::Wait { parity } => return self.wait(&address, self.operand(parity)),
        };
        let elected = self.elect();
        emit!(self, "@{elected} mbarrier.{instruction}");
    }

    fn wait(&mut self, address: &str, parity: Operand) {
        let (spin, done) = (self.new_label(), self.new_label());
        let (test, spins) = (self.fresh(Class::Pred), self.fresh(Class::B32));
        emit!(self, "mov.u32 {spins}, 0");
        self.place(&spin);
        emit!(self, "mbarrier.try_wait.parity.shared.b64 {test}, {address}, {parity}");
        emit!(self, "@{test} bra {done}");
        // A thread that has ended at a poll never arrives.
        if takes_control_block(self.kernel) {
            emit!(self, "add.u32 {spins}, {spins}, 1");
            emit!(self, "setp.lt.u32 {test}, {spins}, {SPINS_PER_POLL}");
            emit!(self, "@{test} bra {spin}");
            // The assembler would otherwise wait after every `wgmma`, so that none outlives the thread.
            emit!(self, "wgmma.wait_group.sync.aligned 0");
            self.heed_relay();
        }
        emit!(self, "bra {spin}");
        self.place(&done);
    }
}
