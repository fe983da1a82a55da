//! Prints kernels as PTX. The kernel IR sits just above PTX, so each statement becomes one instruction or a few.
//!
//! Rounding modes are always spelt out, so that `ptxas` cannot fuse what the simulator did not. Registers are declared
//! as plain bits, and each instruction says how it reads them.

mod arithmetic;
pub(crate) mod control;
mod matrix;
mod memory;
pub(crate) mod sizes;
mod teams;
mod tma;

use std::collections::BTreeSet;
use std::fmt::{self, Display, Write};

use cranelift_entity::{EntitySet, SecondaryMap};
use frit_kernel::{Expr, Kernel, Mem, Reg, Stmt, Target, TensorMap, Tile, Ty, Var, eval};
use frit_types::{Error, Frame, Result};

use self::control::takes_control_block;
use self::sizes::Size;

/// Each architecture that is printed for by name, with the first PTX version that has all that Frit uses of it.
const ARCHITECTURES: &[(u32, &str)] = &[
    (75, "6.3"),
    (80, "7.0"),
    (86, "7.1"),
    (87, "7.4"),
    (89, "7.8"),
    (90, "8.1"),
    (100, "8.6"),
    (103, "8.8"),
    (110, "9.0"),
    (120, "8.7"),
    (121, "8.8"),
];

/// An unknown card gets PTX for this architecture at most, which every assembler that knows the card will accept.
const PORTABLE: u32 = 90;

/// The architecture that has warpgroups. Code that uses them runs on no other.
const HOPPER: u32 = 90;

/// A kernel with more shared memory than this must be given it at launch.
const STATIC_SHARED_BYTES: usize = 48 << 10;

/// Smaller blocks limit a thread's registers no less, so code that serves several shapes allows this many threads.
const USUAL_BLOCK: u32 = 128;

/// A module that holds one kernel. The kernel must be valid for the target.
pub fn print(kernel: &Kernel, target: &Target) -> Result<String> {
    let dialect = Dialect::of(target)?;
    Ok(dialect.module([&dialect.entry(kernel, 0, target, &[], None)]))
}

pub(crate) fn dynamic_shared_bytes(kernel: &Kernel) -> usize {
    Some(kernel.shared_bytes()).filter(|&bytes| bytes > STATIC_SHARED_BYTES).unwrap_or(0)
}

/// One kernel's part of a module.
pub(crate) struct Entry {
    pub position: usize,
    pub name: String,
    pub text: String,
    /// The directives for the files that its line table mentions.
    files: Vec<String>,
    pub has_warpgroups: bool,
}

/// A source line, with the number that its file has throughout a program.
#[derive(Clone)]
pub(crate) struct Line {
    pub number: usize,
    pub frame: Frame,
}

impl Line {
    /// A path may hold any character, and an assembler takes only plain ones.
    fn file_directive(&self) -> String {
        let plain = |c: char| if c.is_ascii_alphanumeric() || " /._-+<>@~=,".contains(c) { c } else { '_' };
        format!(".file {} \"{}\"\n", self.number, self.frame.file.chars().take(1024).map(plain).collect::<String>())
    }
}

/// The line on which an entry is declared, and its parameters without any spaces.
pub(crate) fn parameters(text: &str, name: &str) -> Option<(usize, String)> {
    text.match_indices(".entry").find_map(|(at, word)| {
        let list = text[at + word.len()..].trim_start().strip_prefix(name)?.trim_start().strip_prefix('(')?;
        Some((text[..at].matches('\n').count() + 1, list.split_once(')')?.0.split_whitespace().collect()))
    })
}

#[derive(Clone, Copy)]
pub(crate) struct Dialect {
    sm: u32,
    version: &'static str,
}

impl Dialect {
    pub fn of(target: &Target) -> Result<Self> {
        let card = target.architecture.capability();
        let suits = |sm: u32| card.is_some_and(|card| sm == card || sm <= card.min(PORTABLE));
        match ARCHITECTURES.iter().rfind(|(sm, _)| suits(*sm)) {
            Some(&(sm, version)) => Ok(Self { sm, version }),
            None => {
                Err(Error::Unsupported(format!("Frit needs an NVIDIA GPU from sm_75 up, not {}", target.architecture)))
            }
        }
    }

    pub fn module<'a>(self, entries: impl IntoIterator<Item = &'a Entry>) -> String {
        let entries: Vec<&Entry> = entries.into_iter().collect();
        let (suffix, alignment) = match entries.iter().any(|entry| entry.has_warpgroups) {
            true => ("a", Tile::ALIGNMENT),
            false => ("", 16),
        };
        let mut text = format!(".version {}\n.target sm_{}{suffix}\n.address_size 64\n\n", self.version, self.sm);
        text += &format!(".extern .shared .align {alignment} .b8 dynamic_shared[];\n");
        text.extend(entries.iter().flat_map(|entry| &entry.files).map(String::as_str).collect::<BTreeSet<_>>());
        text.extend(entries.iter().flat_map(|entry| ["\n", &entry.text]));
        text
    }

    /// `position` keeps apart the kernels of a module that have one name. Any `sizes` become its last arguments.
    pub fn entry(
        self,
        kernel: &Kernel,
        position: usize,
        target: &Target,
        lines: &[Option<Line>],
        sizes: Option<&[Size]>,
    ) -> Entry {
        let mut printer = Printer {
            kernel,
            lines,
            line: None,
            sizes: sizes.unwrap_or_default(),
            sizes_taken: 0,
            atomic_bytes: None,
            sm: self.sm,
            text: String::new(),
            counts: [0; 4],
            labels: 0,
            regs: SecondaryMap::new(),
            vars: SecondaryMap::new(),
            bases: SecondaryMap::new(),
            varying: teams::varying(kernel),
            converged: true,
            has_warpgroups: kernel.has_warpgroups() || !kernel.tensor_maps().is_empty(),
            copies_fragments: matrix::blocks_with_wgmma(&kernel.body) > 1,
            unfinished: Vec::new(),
            fleeting: matrix::fleeting_fragments(kernel),
            maps: kernel.tensor_maps(),
        };
        printer.bind_memories();
        printer.prepare_teams();
        printer.stmts(&kernel.body);

        let (name, cooperative) = (format!("{}_{position}", kernel.name), kernel.is_cooperative());
        let control = takes_control_block(kernel).then(|| "control".into());
        let params =
            (0..if kernel.takes_table { 1 } else { kernel.params }).map(|param| format!("arg{param}")).chain(control);
        let params = params.chain((0..printer.sizes.len()).map(|size| format!("size{size}")));
        let threads = if sizes.is_some() { kernel.block_threads.max(USUAL_BLOCK) } else { kernel.block_threads };
        let maps =
            (0..printer.maps.len()).map(|map| format!("\n\t.param .align 64 .b8 map{map}[{}]", TensorMap::BYTES));
        let params: Vec<_> = params.map(|param| format!("\n\t.param .u64 {param}")).chain(maps).collect();
        // These bounds cap the registers, so that a block always fits and a cooperative grid is always resident.
        let mut text = format!(".visible .entry {name}({})\n.maxntid {}\n", params.join(","), threads);
        if cooperative {
            text += &format!(".minnctapersm {}\n", kernel.blocks.div_ceil(target.processors));
        } else if kernel.min_resident_blocks > 1 {
            text += &format!(".minnctapersm {}\n", kernel.min_resident_blocks);
        }
        text += "{\n";
        for ((ty, prefix), count) in CLASSES.into_iter().zip(printer.counts).filter(|&(_, count)| count > 0) {
            text += &format!("\t.reg .{ty} %{prefix}<{count}>;\n");
        }
        let files = lines.iter().flatten().map(Line::file_directive).collect();
        Entry {
            position,
            name,
            text: text + &printer.text + "\tret;\n}\n",
            files,
            has_warpgroups: printer.has_warpgroups,
        }
    }
}

#[derive(Clone, Copy)]
enum Class {
    Pred,
    B16,
    B32,
    B64,
}

/// The type and the prefix of each [`Class`] of register.
const CLASSES: [(&str, &str); 4] = [("pred", "p"), ("b16", "h"), ("b32", "r"), ("b64", "d")];

impl From<Ty> for Class {
    fn from(ty: Ty) -> Self {
        match ty {
            Ty::Pred => Self::Pred,
            Ty::I32 | Ty::F32 => Self::B32,
            Ty::I64 | Ty::F64 => Self::B64,
        }
    }
}

#[derive(Clone, Copy)]
enum Operand {
    Register(Class, u32),
    Immediate(Ty, u64),
}

impl Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Register(class, number) => write!(f, "%{}{number}", CLASSES[class as usize].1),
            Self::Immediate(Ty::F32, bits) => write!(f, "0f{bits:08X}"),
            Self::Immediate(Ty::F64, bits) => write!(f, "0d{bits:016X}"),
            Self::Immediate(ty, bits) => write!(f, "{}", eval::signed(ty, bits)),
        }
    }
}

/// An instruction's type suffix. `reading` is `s`, `u` or `b`, and matters only to integers.
#[derive(Clone, Copy)]
struct Suffix(Ty, char);

impl Display for Suffix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(ty @ (Ty::I32 | Ty::I64), reading) => write!(f, "{reading}{}", ty.bits()),
            Self(ty, _) => ty.fmt(f),
        }
    }
}

struct Printer<'a> {
    kernel: &'a Kernel,
    /// For each of the kernel's origins.
    lines: &'a [Option<Line>],
    /// The file and the line that the table has reached.
    line: Option<(usize, u32)>,
    sizes: &'a [Size],
    sizes_taken: usize,
    /// The size of the largest global memory that has atomics.
    atomic_bytes: Option<usize>,
    sm: u32,
    text: String,
    /// The registers handed out so far, by class.
    counts: [u32; 4],
    labels: u32,
    regs: SecondaryMap<Reg, Option<Operand>>,
    vars: SecondaryMap<Var, Option<Operand>>,
    bases: SecondaryMap<Mem, Option<Operand>>,
    /// The registers that may differ between the lanes of a warp.
    varying: EntitySet<Reg>,
    /// Whether whole warps reach the statement being printed.
    converged: bool,
    has_warpgroups: bool,
    /// Whether each `wgmma` gets its own copies of its fragments. See [`matrix`].
    copies_fragments: bool,
    /// The results of warpgroups' matmuls that may still be running.
    unfinished: Vec<Reg>,
    /// The fragments that need no copies.
    fleeting: BTreeSet<Reg>,
    maps: Vec<&'a TensorMap>,
}

macro_rules! emit {
    ($printer:expr, $($format:tt)*) => {
        $printer.instruction(format_args!($($format)*))
    };
}
use emit;

impl Printer<'_> {
    fn instruction(&mut self, text: fmt::Arguments) {
        writeln!(self.text, "\t{text};").expect("writing to a string succeeds");
    }

    fn fresh(&mut self, class: impl Into<Class>) -> Operand {
        let class = class.into();
        self.counts[class as usize] += 1;
        Operand::Register(class, self.counts[class as usize] - 1)
    }

    fn ty(&self, reg: Reg) -> Ty {
        self.kernel.regs[reg]
    }

    fn define(&mut self, reg: Reg) -> Operand {
        if let Some(Line { number, frame }) =
            self.kernel.origin(reg).and_then(|origin| self.lines.get(origin as usize)?.as_ref())
            && self.line.replace((*number, frame.line)) != Some((*number, frame.line))
        {
            writeln!(self.text, "\t.loc {number} {} 0", frame.line).expect("writing to a string succeeds");
        }
        let register = self.fresh(self.ty(reg));
        *self.regs[reg].insert(register)
    }

    fn operand(&self, reg: Reg) -> Operand {
        self.regs[reg].expect("a register is defined before it is used")
    }

    /// An operand for a place that takes no immediate, or that reads it as another type.
    fn register(&mut self, reg: Reg) -> Operand {
        let value = self.operand(reg);
        let Operand::Immediate(ty, _) = value else { return value };
        let register = self.fresh(ty);
        self.copy(ty, register, value);
        register
    }

    fn var(&mut self, var: Var) -> Operand {
        let register = self.vars[var].unwrap_or_else(|| self.fresh(self.kernel.vars[var]));
        *self.vars[var].insert(register)
    }

    fn copy(&mut self, ty: Ty, to: Operand, from: Operand) {
        emit!(self, "mov.{} {to}, {from}", Suffix(ty, 'b'));
    }

    fn new_label(&mut self) -> String {
        self.labels += 1;
        format!("$L{}", self.labels)
    }

    fn place(&mut self, label: &str) {
        self.text.extend([label, ":\n"]);
    }

    fn stmts(&mut self, stmts: &[Stmt]) {
        for stmt in stmts {
            self.finish_matmuls_before(Some(stmt));
            match *stmt {
                Stmt::Let(to, Expr::Const(bits)) if self.ty(to) != Ty::Pred => {
                    self.regs[to] = Some(Operand::Immediate(self.ty(to), bits));
                }
                Stmt::Let(to, expr) => self.compute(to, expr),
                Stmt::Set(var, value) => {
                    let to = self.var(var);
                    self.copy(self.ty(value), to, self.operand(value));
                }
                Stmt::Load(ref to, address) => self.load(to, address),
                Stmt::Store(address, ref values) => self.store(address, values),
                Stmt::Atomic(op, address, ref values) => self.atomic(op, address, values),
                Stmt::Shuffle { to, value, lane, width } => self.shuffle(to, value, lane, width),
                Stmt::Exchange { to, how, address, value } => self.exchange(to, how, address, value),
                Stmt::Copy(transfer) => self.start_copy(transfer),
                Stmt::Await(batches) => self.await_copies(batches),
                Stmt::CopyTile(ref copy) => self.copy_tile(copy),
                Stmt::Mbarrier(address, action) => self.mbarrier(address, action),
                Stmt::LoadMatrices { ref to, address, transposed } => self.load_matrices(to, address, transposed),
                Stmt::Mma(ref mma) => self.mma(mma),
                Stmt::Check { .. } => {}
                Stmt::Barrier(team) => self.barrier(team),
                Stmt::Poll => self.poll(),
                Stmt::EndUnless(holds) => {
                    let holds = self.operand(holds);
                    emit!(self, "@!{holds} exit");
                }
                Stmt::If { condition, ref then, ref otherwise } => {
                    let unfinished = std::mem::take(&mut self.unfinished);
                    self.governed_by(condition, |this| this.branch(condition, then, otherwise));
                    self.unfinished = unfinished;
                }
                Stmt::Loop { ref head, condition, ref body, .. } => {
                    self.governed_by(condition, |this| this.repeat(head, condition, body));
                }
            }
        }
        self.finish_matmuls_before(None);
    }

    /// For the length of one expression, the arguments that hold its sizes stand in for those constants.
    fn compute(&mut self, to: Reg, expr: Expr) {
        let (sizes, first) = (self.sizes, self.sizes_taken);
        while let Some(&Size { constant, .. }) = sizes.get(self.sizes_taken).filter(|size| size.user == to) {
            let (ty, number) = (self.ty(constant), self.sizes_taken);
            let register = self.fresh(ty);
            emit!(self, "ld.param.{} {register}, [size{number}]", Suffix(ty, 'b'));
            (self.regs[constant], self.sizes_taken) = (Some(register), number + 1);
        }
        let register = self.define(to);
        self.expr(self.ty(to), register, expr);
        for &Size { constant, bits, .. } in &sizes[first..self.sizes_taken] {
            self.regs[constant] = Some(Operand::Immediate(self.ty(constant), bits));
        }
    }

    fn governed_by(&mut self, condition: Reg, print: impl FnOnce(&mut Self)) {
        let outside = self.converged;
        self.converged &= !self.varying.contains(condition);
        print(self);
        self.converged = outside;
    }

    fn branch(&mut self, condition: Reg, then: &[Stmt], otherwise: &[Stmt]) {
        let (condition, skip) = (self.operand(condition), self.new_label());
        emit!(self, "@!{condition} bra {skip}");
        self.stmts(then);
        if otherwise.is_empty() {
            return self.place(&skip);
        }
        let end = self.new_label();
        emit!(self, "bra {end}");
        self.place(&skip);
        self.stmts(otherwise);
        self.place(&end);
    }

    fn repeat(&mut self, head: &[Stmt], condition: Reg, body: &[Stmt]) {
        let (start, end) = (self.new_label(), self.new_label());
        self.place(&start);
        self.stmts(head);
        let condition = self.operand(condition);
        emit!(self, "@!{condition} bra {end}");
        if self.has_warpgroups {
            self.accumulate_in_place(body);
        }
        self.stmts(body);
        emit!(self, "bra {start}");
        self.place(&end);
    }
}
