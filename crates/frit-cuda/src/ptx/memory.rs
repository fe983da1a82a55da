//! Addresses, loads, stores and atomics. Narrow cells travel packed into 32-bit words.

use frit_kernel::{Address, Atomic, Exchange, Mem, Memory, Reg, Space, Stmt, Tile, Ty, eval, walk};

use super::{Class, Operand, Printer, Suffix, dynamic_shared_bytes, emit};

/// The most that is left in an instruction as its offset, in bytes. The hardware's field has 24 bits and a sign.
const NEAR: i64 = 1 << 23;

fn space(memory: Memory) -> &'static str {
    match memory.space {
        Space::Global { .. } => "global",
        Space::Shared { .. } => "shared",
        Space::Local => "local",
    }
}

/// The type of an access to `count` cells, and the cells in each of the registers that it moves.
fn shape(memory: Memory, count: usize) -> (String, usize) {
    let width = memory.cell.bytes();
    let packed = (4 / width).clamp(1, count);
    let ty = if width < 4 { format!("u{}", 8 * width * packed) } else { Suffix(memory.cell.ty(), 'b').to_string() };
    (if count == packed { ty } else { format!("v{}.{ty}", count / packed) }, packed)
}

pub(super) fn vector(words: &[Operand]) -> String {
    match words {
        [word] => word.to_string(),
        _ => format!("{{{}}}", words.iter().map(Operand::to_string).collect::<Vec<_>>().join(", ")),
    }
}

/// The selector of a `prmt` whose result has byte `source(i)` of its operands as byte `i`.
fn selector(source: impl Fn(usize) -> usize) -> usize {
    (0..4).map(|byte| source(byte) << (4 * byte)).sum()
}

impl Printer<'_> {
    /// Puts the address of each memory that is used in a register.
    pub(super) fn bind_memories(&mut self) {
        let kernel = self.kernel;
        let shared = if dynamic_shared_bytes(kernel) > 0 { "dynamic_shared" } else { "static_shared" };
        if kernel.shared_bytes() > dynamic_shared_bytes(kernel) {
            let alignment = if self.has_warpgroups { Tile::ALIGNMENT } else { 16 };
            emit!(self, ".shared .align {alignment} .b8 {shared}[{}]", kernel.shared_bytes());
        }
        walk(&kernel.body, &mut |stmt| {
            if let Stmt::Atomic(_, address, _) = stmt
                && let memory @ Memory { space: Space::Global { .. }, .. } = kernel.mems[address.mem]
            {
                self.atomic_bytes = self.atomic_bytes.max(Some(memory.bytes()));
            }
            for mem in stmt.memories() {
                if self.bases[mem].is_none() {
                    self.bases[mem] = Some(self.base(mem, shared));
                }
            }
        });
    }

    fn base(&mut self, mem: Mem, shared: &str) -> Operand {
        let memory = self.kernel.mems[mem];
        let base = self.fresh(if matches!(memory.space, Space::Shared { .. }) { Class::B32 } else { Class::B64 });
        match memory.space {
            Space::Global { param, .. } => {
                emit!(self, "ld.param.u64 {base}, [arg{}]", if self.kernel.takes_table { 0 } else { param });
                if self.kernel.takes_table {
                    emit!(self, "ld.u64 {base}, [{base}+{}]", 8 * param);
                }
                emit!(self, "cvta.to.global.u64 {base}, {base}");
            }
            // An empty memory is never accessed, and need not have been declared.
            _ if memory.cells == 0 => {}
            Space::Shared { offset } => emit!(self, "mov.u32 {base}, {shared}+{offset}"),
            Space::Local => {
                emit!(self, ".local .align 16 .b8 local_{mem}[{}]", memory.bytes());
                emit!(self, "mov.u64 {base}, local_{mem}");
            }
        }
        base
    }

    /// A register plus an immediate. `ptxas` shares the register among accesses that differ only in their offset.
    pub(super) fn address(&mut self, address: Address) -> String {
        let (base, bytes) = self.pointer(address);
        format!("[{base}+{bytes}]")
    }

    pub(super) fn pointer(&mut self, Address { mem, index, offset }: Address) -> (Operand, i64) {
        let memory = self.kernel.mems[mem];
        let (width, mut base) = (memory.cell.bytes() as i64, self.bases[mem].expect("the memory is bound"));
        let pointer = if matches!(memory.space, Space::Shared { .. }) { Ty::I32 } else { Ty::I64 };
        let mut cells = offset;
        match self.operand(index) {
            Operand::Immediate(ty, bits) => cells = cells.wrapping_add(eval::signed(ty, bits)),
            register => {
                let sum = self.fresh(pointer);
                match (self.ty(index), pointer) {
                    (Ty::I32, Ty::I64) => emit!(self, "mad.wide.s32 {sum}, {register}, {width}, {base}"),
                    (Ty::I64, Ty::I32) => {
                        emit!(self, "cvt.u32.u64 {sum}, {register}");
                        emit!(self, "mad.lo.s32 {sum}, {sum}, {width}, {base}");
                    }
                    _ => emit!(self, "mad.lo.s{} {sum}, {register}, {width}, {base}", pointer.bits()),
                }
                base = sum;
            }
        }
        let bytes = cells.wrapping_mul(width);
        if (-NEAR..NEAR).contains(&bytes) {
            return (base, bytes);
        }
        let (sum, far) = (self.fresh(pointer), Operand::Immediate(pointer, bytes as u64));
        emit!(self, "add.s{} {sum}, {base}, {far}", pointer.bits());
        (sum, 0)
    }

    pub(super) fn load(&mut self, to: &[Reg], address: Address) {
        let (memory, address) = (self.kernel.mems[address.mem], self.address(address));
        let ((ty, packed), width) = (shape(memory, to.len()), memory.cell.bytes());
        let cells: Vec<_> = to.iter().map(|&reg| self.define(reg)).collect();
        let words: Vec<_> =
            cells.chunks(packed).map(|cells| if packed == 1 { cells[0] } else { self.fresh(Class::B32) }).collect();
        let cache = match memory.space {
            // Atomics work in the common cache, so a larger input is marked to leave it first.
            Space::Global { writable: false, .. } if self.atomic_bytes.is_some_and(|bytes| bytes < memory.bytes()) => {
                ".cs.nc"
            }
            Space::Global { writable: false, .. } => ".nc",
            _ => "",
        };
        emit!(self, "ld.{}{cache}.{ty} {}, {address}", space(memory), vector(&words));
        for (i, cell) in cells.iter().enumerate().filter(|_| packed > 1) {
            let selector = selector(|byte| if byte < width { i % packed * width + byte } else { 4 });
            emit!(self, "prmt.b32 {cell}, {}, 0, {selector:#06x}", words[i / packed]);
        }
    }

    pub(super) fn store(&mut self, address: Address, values: &[Reg]) {
        let (memory, address) = (self.kernel.mems[address.mem], self.address(address));
        let (ty, packed) = shape(memory, values.len());
        let words: Vec<_> = values.chunks(packed).map(|cells| self.pack(cells, memory.cell.bytes())).collect();
        emit!(self, "st.{}.{ty} {address}, {}", space(memory), vector(&words));
    }

    fn pack(&mut self, cells: &[Reg], width: usize) -> Operand {
        let mut word = self.register(cells[0]);
        for (i, &cell) in cells.iter().enumerate().skip(1) {
            let (wider, cell) = (self.fresh(Class::B32), self.operand(cell));
            let selector = selector(|byte| if byte / width == i { 4 + byte % width } else { byte });
            emit!(self, "prmt.b32 {wider}, {word}, {cell}, {selector:#06x}");
            word = wider;
        }
        word
    }

    pub(super) fn atomic(&mut self, op: Atomic, address: Address, values: &[Reg]) {
        let (memory, address) = (self.kernel.mems[address.mem], self.address(address));
        let (name, reading) = atomic_name(op);
        let (ty, words) =
            (Suffix(memory.cell.ty(), reading), values.iter().map(|&value| self.register(value)).collect::<Vec<_>>());
        let count = if words.len() > 1 { format!(".v{}", words.len()) } else { String::new() };
        emit!(self, "red.{}.{name}{count}.{ty} {address}, {}", space(memory), vector(&words));
    }

    pub(super) fn exchange(&mut self, to: Reg, how: Exchange, address: Address, value: Reg) {
        let ((name, reading), expected) = match how {
            Exchange::Combine(op) => (atomic_name(op), String::new()),
            Exchange::IfEqual(expected) => (("cas", 'b'), format!("{}, ", self.operand(expected))),
        };
        let (ty, address, value) = (Suffix(self.ty(value), reading), self.address(address), self.operand(value));
        let to = self.define(to);
        emit!(self, "atom.acq_rel.gpu.global.{name}.{ty} {to}, {address}, {expected}{value}");
    }
}

fn atomic_name(op: Atomic) -> (&'static str, char) {
    match op {
        Atomic::Add => ("add", 'u'),
        Atomic::Min | Atomic::Max => (op.name(), 's'),
        Atomic::UMin => ("min", 'u'),
        Atomic::UMax => ("max", 'u'),
        Atomic::And | Atomic::Or | Atomic::Xor => (op.name(), 'b'),
    }
}
