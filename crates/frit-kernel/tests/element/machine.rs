//! Runs one element operation two ways: as kernel IR, and on the array IR's interpreter.

use cranelift_entity::EntityRef;
use frit_ir::{Literal, Op, OpKind, Program};
use frit_kernel::{Address, Binary, Builder, Expr, Kernel, Memory, Reg, Space, Stmt, Target, Ty, Unary, element, eval};
use frit_types::{ArrayType, DType, Loc, UnaryOp};

#[derive(Clone, Debug)]
pub struct Case {
    pub kind: OpKind,
    pub to: DType,
    /// A literal of one element becomes a constant of the kernel.
    pub inputs: Vec<Literal>,
}

impl Case {
    pub fn new(kind: OpKind, inputs: &[Literal]) -> Self {
        let is_test = matches!(kind, OpKind::Compare { .. } | OpKind::Unary(UnaryOp::IsFinite));
        Self { kind, to: if is_test { DType::Bool } else { inputs[0].dtype }, inputs: inputs.to_vec() }
    }

    pub fn len(&self) -> usize {
        self.inputs.iter().map(|input| input.bytes.len() / input.dtype.bytes()).max().unwrap()
    }

    pub fn describe(&self, i: usize) -> String {
        let inputs: Vec<_> = self.inputs.iter().map(|x| format!("{:e} ({:#x})", x.float(i), x.bits(i))).collect();
        format!("{:?} from {} to {} of {}", self.kind, self.inputs[0].dtype, self.to, inputs.join(", "))
    }

    /// The interpreter's result, unless the operation is not defined on these types.
    pub fn reference(&self) -> Option<Literal> {
        let mut program = Program::default();
        let mut array = |dtype| program.types.push(ArrayType::new(dtype, &[self.len()]));
        let operands = self.inputs.iter().map(|input| array(input.dtype)).collect();
        let results = [array(self.to)].into_iter().collect();
        let op = Op { kind: self.kind.clone(), operands, results, regions: vec![], loc: Loc::default() };
        (program.body.params, program.body.results) = (op.operands.clone(), op.results.clone());
        program.body.ops.push(op);
        frit_ir::verify(&program).ok()?;
        frit_ir::interpret(&program, &self.inputs).unwrap().pop()
    }

    /// The kernel, the register that holds the result, and that result after an iteration through memory.
    pub fn build(&self, target: &Target) -> (Kernel, Reg, Reg) {
        let (mut builder, dtype) = (Builder::new(target), self.inputs[0].dtype);
        let b = &mut builder;
        let args = self.inputs.iter().enumerate().map(|(param, input)| {
            let loaded = load(b, param, dtype);
            match input.splat() {
                Some(bits) => element::constant(b, dtype, bits),
                None => element::decode(b, dtype, loaded),
            }
        });
        let args: Vec<Reg> = args.collect();
        let result = match self.kind {
            OpKind::Unary(op) => element::unary(b, op, dtype, args[0]),
            OpKind::Binary(op) => element::binary(b, op, dtype, args[0], args[1]),
            OpKind::Fma => element::fma(b, dtype, args[0], args[1], args[2]),
            OpKind::Compare { direction, total } => element::compare(b, direction, total, dtype, args[0], args[1]),
            OpKind::Convert => element::convert(b, dtype, self.to, args[0]),
            OpKind::ReducePrecision { exponent_bits, mantissa_bits } => {
                element::reduce_precision(b, dtype, exponent_bits, mantissa_bits, args[0])
            }
            OpKind::Bitcast => {
                let bits = element::to_bits(b, dtype, args[0]);
                element::from_bits(b, self.to, bits)
            }
            _ => unreachable!(),
        };
        let encoded = element::encode(b, self.to, result);
        assert_eq!((b.ty(result), b.ty(encoded)), (element::ty(self.to), element::cell(self.to).ty()));
        let bits = element::to_bits(b, self.to, result);
        let reread = element::from_bits(b, self.to, bits);
        let address = address(b, args.len(), self.to, true);
        b.push(Stmt::Store(address, [encoded].into_iter().collect()));
        let (name, params) = ("case".into(), args.len() + 1);
        let kernel = Kernel { name, params, blocks: 1, block_threads: target.warp, ..builder.finish() };
        frit_kernel::verify(&kernel, target).unwrap();
        (kernel, result, reread)
    }

    pub fn run(&self, target: &Target) -> Literal {
        let (kernel, result, reread) = self.build(target);
        let (regs, vars) = (vec![0; kernel.regs.len()], vec![0; kernel.vars.len()]);
        let mut thread = Thread { kernel: &kernel, inputs: &self.inputs, position: 0, regs, vars, stored: 0 };
        let results = (0..self.len()).map(|position| {
            thread.position = position;
            thread.run(&kernel.body);
            let (held, reread) = (thread.regs[result.index()], thread.regs[reread.index()]);
            let is_nan = self.to.is_float() && eval::float(kernel.regs[result], held).is_nan();
            assert!(held == reread || is_nan, "{} is left as {held:#x}", self.describe(position));
            thread.stored
        });
        Literal::from_bits(self.to, results)
    }
}

pub fn targets() -> [Target; 2] {
    [Target::cpu(4), Target::nvidia(90)]
}

fn address(b: &mut Builder, param: usize, dtype: DType, writable: bool) -> Address {
    let mem = b.declare(Memory { space: Space::Global { param, writable }, cell: element::cell(dtype), cells: 32 });
    Address { mem, index: b.thread(), offset: 0 }
}

pub fn load(b: &mut Builder, param: usize, dtype: DType) -> Reg {
    let address = address(b, param, dtype, false);
    b.load(address, 1)[0]
}

struct Thread<'a> {
    kernel: &'a Kernel,
    inputs: &'a [Literal],
    position: usize,
    regs: Vec<u64>,
    vars: Vec<u64>,
    stored: u64,
}

impl Thread<'_> {
    fn run(&mut self, stmts: &[Stmt]) {
        for stmt in stmts {
            match stmt {
                Stmt::Let(to, expr) => self.regs[to.index()] = self.eval(self.kernel.regs[*to], *expr),
                Stmt::Set(var, value) => self.vars[var.index()] = self.regs[value.index()],
                Stmt::Load(to, from) => self.regs[to[0].index()] = self.inputs[from.mem.index()].bits(self.position),
                Stmt::Store(_, values) => self.stored = self.regs[values[0].index()],
                Stmt::If { condition, then, otherwise } => {
                    self.run(if self.regs[condition.index()] == 1 { then } else { otherwise });
                }
                Stmt::Loop { head, condition, body, .. } => loop {
                    self.run(head);
                    if self.regs[condition.index()] == 0 {
                        break;
                    }
                    self.run(body);
                },
                _ => panic!("an element operation concerns one thread"),
            }
        }
    }

    fn eval(&self, ty: Ty, expr: Expr) -> u64 {
        let (get, ty_of) = (|reg: Reg| self.regs[reg.index()], |reg| self.kernel.regs[reg]);
        match expr {
            Expr::Const(bits) => bits,
            Expr::Thread | Expr::Block => self.position as u64,
            Expr::Unary(op @ (Unary::Exp2Approx | Unary::RcpApprox | Unary::RsqrtApprox), a) => {
                disturb(eval::unary(op, ty, get(a)), get(a))
            }
            Expr::Unary(op, a) => eval::unary(op, ty, get(a)),
            Expr::Binary(op, a, b) => {
                assert!(is_defined(op, ty, get(a), get(b)), "{op} of {:#x} and {:#x}", get(a), get(b));
                eval::binary(op, ty, get(a), get(b))
            }
            Expr::Compare(direction, a, b) => eval::compare(direction, ty_of(a), get(a), get(b)).into(),
            Expr::CompareUnsigned(direction, a, b) => direction.holds(get(a), get(b)).into(),
            Expr::Fma(a, b, c) => eval::fma(ty, get(a), get(b), get(c)),
            Expr::Select(condition, a, b) => get(if get(condition) == 1 { a } else { b }),
            Expr::Cast(cast, a) => eval::cast(cast, ty_of(a), ty, get(a)),
            Expr::Get(var) => self.vars[var.index()],
            Expr::Pair(mma_type, a, b) => eval::pair(mma_type, get(a), get(b)),
        }
    }
}

fn is_defined(op: Binary, ty: Ty, a: u64, b: u64) -> bool {
    match op {
        Binary::Shl | Binary::UShr | Binary::SShr => b < ty.bits().into(),
        Binary::UDiv | Binary::URem => b != 0,
        Binary::Div | Binary::Rem if !ty.is_float() => b != 0 && (a, eval::signed(ty, b)) != (1 << (ty.bits() - 1), -1),
        _ => true,
    }
}

/// Hardware does not round its approximations correctly, so all but powers of two, zeros, infinities and NaNs are moved
/// by an ulp, up or down.
fn disturb(result: u64, operand: u64) -> u64 {
    if result & 0x7f_ffff == 0 || f32::from_bits(result as u32).is_nan() {
        return result;
    }
    result + 2 * (operand.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 63) - 1
}
