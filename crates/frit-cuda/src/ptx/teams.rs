//! Shuffles, barriers and polls.
//!
//! # The grid barrier
//!
//! The device owns one counter, whose low 31 bits are zero between barriers. One thread of each block adds to it: block
//! 0 adds 2^31 less the number of other blocks, and those add 1, so the last arrival flips the top bit and nothing
//! needs resetting. The bit cannot flip before a block's own arrival, so each block reads it once, as the kernel
//! starts, and then knows what to wait for: arriving needs no reply. The release and acquire at device scope, between
//! two block barriers, carry the plain writes of all threads across.
//!
//! A block that has ended at a poll never arrives, so the wait watches for an interrupt too.

use cranelift_entity::EntitySet;
use frit_kernel::{Expr, Kernel, Reg, Space, Stmt, Team, Ty, Var};

use super::control::{FLAG_ADDRESS, INTERRUPTED, RELAY, TICK_BITS, takes_control_block};
use super::{Class, Operand, Printer, emit};

const WARP: u32 = 32;

/// A waiting block looks for an interrupt once in this many spins, a power of two.
pub(super) const SPINS_PER_POLL: u32 = 256;

/// A block that has waited this many spins traps: after seconds in tests, and most of an hour otherwise.
const PATIENCE: u32 = if cfg!(debug_assertions) { 1 << 24 } else { 0u32.wrapping_sub(SPINS_PER_POLL) };

impl Printer<'_> {
    pub(super) fn prepare_teams(&mut self) {
        if takes_control_block(self.kernel) {
            emit!(self, ".reg .b64 %control");
            emit!(self, "ld.param.u64 %control, [control]");
            emit!(self, "cvta.to.global.u64 %control, %control");
        }
        if self.kernel.is_cooperative() {
            emit!(self, ".reg .b32 %phase, %share");
            emit!(self, ".reg .pred %first, %leader");
            emit!(self, "mov.u32 %share, %tid.x");
            emit!(self, "setp.eq.u32 %leader, %share, 0");
            emit!(self, "mov.u32 %share, %ctaid.x");
            emit!(self, "setp.eq.u32 %first, %share, 0");
            emit!(self, "selp.u32 %share, {}, 1, %first", (1 << 31) - (self.kernel.blocks - 1));
            emit!(self, "mov.u32 %phase, 0");
            emit!(self, "@%leader ld.relaxed.gpu.global.u32 %phase, [%control]");
        }
    }

    /// The mask of the lanes that a team waits for. A computed one costs a test for divergence at every use, so where
    /// the whole warp is present anyway, all its teams act as one.
    fn members(&mut self, width: u32) -> Operand {
        if width == WARP || self.converged {
            return Operand::Immediate(Ty::I32, u32::MAX.into());
        }
        let mask = self.fresh(Class::B32);
        emit!(self, "mov.u32 {mask}, %tid.x");
        emit!(self, "and.b32 {mask}, {mask}, {}", WARP - width);
        emit!(self, "shl.b32 {mask}, {:#x}, {mask}", (1u32 << width) - 1);
        mask
    }

    pub(super) fn shuffle(&mut self, to: Reg, value: Reg, lane: Reg, width: u32) {
        let (ty, value, to) = (self.ty(value), self.register(value), self.define(to));
        let (lane, members, bounds) = (self.operand(lane), self.members(width), (WARP - width) << 8 | (WARP - 1));
        let exchange = |this: &mut Self, to: Operand, from: Operand| {
            emit!(this, "shfl.sync.idx.b32 {to}, {from}, {lane}, {bounds:#x}, {members}");
        };
        match ty {
            Ty::I32 | Ty::F32 => exchange(self, to, value),
            Ty::I64 | Ty::F64 => {
                let (low, high) = (self.fresh(Class::B32), self.fresh(Class::B32));
                emit!(self, "mov.b64 {{{low}, {high}}}, {value}");
                exchange(self, low, low);
                exchange(self, high, high);
                emit!(self, "mov.b64 {to}, {{{low}, {high}}}");
            }
            Ty::Pred => {
                let word = self.fresh(Class::B32);
                emit!(self, "selp.b32 {word}, 1, 0, {value}");
                exchange(self, word, word);
                emit!(self, "setp.ne.b32 {to}, {word}, 0");
            }
        }
    }

    pub(super) fn barrier(&mut self, team: Team) {
        match team {
            Team::Lanes(width) => {
                let members = self.members(width);
                emit!(self, "bar.warp.sync {members}");
            }
            Team::Block => {
                // Warpgroups read shared memory by another path than threads write it.
                if self.has_warpgroups {
                    emit!(self, "fence.proxy.async.shared::cta");
                }
                emit!(self, "bar.sync 0")
            }
            Team::Grid => self.grid_barrier(),
        }
    }

    /// Ends the thread if the relay has an interrupt, and otherwise gives its tick.
    pub(super) fn heed_relay(&mut self) -> Operand {
        let (relay, test) = (self.fresh(Class::B32), self.fresh(Class::Pred));
        emit!(self, "ld.relaxed.gpu.global.u32 {relay}, [%control+{RELAY}]");
        emit!(self, "setp.eq.u32 {test}, {relay}, {INTERRUPTED}");
        emit!(self, "@{test} exit");
        relay
    }

    /// See "Interrupts" in [`super::control`].
    pub(super) fn poll(&mut self) {
        let [tick, word, lanes] = [Class::B32; 3].map(|class| self.fresh(class));
        let (flag, test, done) = (self.fresh(Class::B64), self.fresh(Class::Pred), self.new_label());
        let relay = self.heed_relay();
        emit!(self, "mov.u32 {tick}, %globaltimer_lo");
        emit!(self, "shr.u32 {tick}, {tick}, {TICK_BITS}");
        emit!(self, "setp.eq.u32 {test}, {relay}, {tick}");
        emit!(self, "@{test} bra {done}");
        // Atomics on one word take turns, so only one lane of each warp tries.
        emit!(self, "activemask.b32 {lanes}");
        emit!(self, "mov.u32 {word}, %lanemask_lt");
        emit!(self, "and.b32 {lanes}, {lanes}, {word}");
        emit!(self, "setp.ne.u32 {test}, {lanes}, 0");
        emit!(self, "@{test} bra {done}");
        emit!(self, "atom.relaxed.gpu.global.cas.b32 {word}, [%control+{RELAY}], {relay}, {tick}");
        emit!(self, "setp.ne.u32 {test}, {word}, {relay}");
        emit!(self, "@{test} bra {done}");
        emit!(self, "ld.global.u64 {flag}, [%control+{FLAG_ADDRESS}]");
        emit!(self, "ld.relaxed.sys.global.u32 {word}, [{flag}]");
        emit!(self, "setp.ne.u32 {test}, {word}, 0");
        emit!(self, "@{test} st.relaxed.gpu.global.u32 [%control+{RELAY}], {INTERRUPTED}");
        self.place(&done);
    }

    /// See "The grid barrier" above.
    fn grid_barrier(&mut self) {
        let (spin, done) = (self.new_label(), self.new_label());
        let (seen, spins, test) = (self.fresh(Class::B32), self.fresh(Class::B32), self.fresh(Class::Pred));
        emit!(self, "bar.sync 0");
        emit!(self, "@!%leader bra {done}");
        emit!(self, "red.release.gpu.global.add.u32 [%control], %share");
        emit!(self, "not.b32 %phase, %phase");
        emit!(self, "mov.u32 {spins}, {PATIENCE}");
        self.place(&spin);
        emit!(self, ".pragma \"nounroll\"");
        emit!(self, "ld.acquire.gpu.global.u32 {seen}, [%control]");
        emit!(self, "xor.b32 {seen}, {seen}, %phase");
        emit!(self, "setp.ge.s32 {test}, {seen}, 0");
        emit!(self, "@{test} bra {done}");
        emit!(self, "sub.u32 {spins}, {spins}, 1");
        emit!(self, "and.b32 {seen}, {spins}, {}", SPINS_PER_POLL - 1);
        emit!(self, "setp.ne.u32 {test}, {seen}, 0");
        emit!(self, "@{test} bra {spin}");
        self.heed_relay();
        emit!(self, "setp.ne.u32 {test}, {spins}, 0");
        emit!(self, "@{test} bra {spin}");
        emit!(self, "trap");
        self.place(&done);
        emit!(self, "bar.sync 0");
    }
}

/// The registers that may differ between the lanes of a warp.
pub(super) fn varying(kernel: &Kernel) -> EntitySet<Reg> {
    let mut analysis = Variation { kernel, regs: EntitySet::new(), vars: EntitySet::new(), changed: true };
    while std::mem::take(&mut analysis.changed) {
        analysis.stmts(&kernel.body, false);
    }
    analysis.regs
}

struct Variation<'a> {
    kernel: &'a Kernel,
    regs: EntitySet<Reg>,
    vars: EntitySet<Var>,
    changed: bool,
}

impl Variation<'_> {
    /// `diverged` says that only some lanes may be running.
    fn stmts(&mut self, stmts: &[Stmt], diverged: bool) {
        for stmt in stmts {
            let is_broadcast = matches!(*stmt, Stmt::Shuffle { lane, width: WARP, .. } if !self.regs.contains(lane));
            let varies = stmt.uses().iter().any(|&reg| self.regs.contains(reg))
                || match *stmt {
                    Stmt::Let(_, Expr::Thread) | Stmt::Shuffle { .. } | Stmt::Exchange { .. } => true,
                    Stmt::LoadMatrices { .. } | Stmt::Mma(_) => true,
                    Stmt::Let(_, Expr::Get(var)) => self.vars.contains(var),
                    Stmt::Load(_, address) => self.kernel.mems[address.mem].space == Space::Local,
                    _ => false,
                };
            let varies = varies && !is_broadcast;
            if let Stmt::Set(var, _) = *stmt {
                self.changed |= (varies || diverged) && self.vars.insert(var);
            }
            stmt.defines().iter().for_each(|&reg| self.changed |= varies && self.regs.insert(reg));
            stmt.children().for_each(|child| self.stmts(child, diverged || varies));
        }
    }
}
