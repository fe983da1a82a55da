//! Sizes as arguments, so that one op at many shapes is one piece of code.
//!
//! A register is *positional* if it follows from the thread's place in the grid alone. The integer constants that meet
//! one are the kernel's *sizes*: bounds, strides, reciprocals and shifts. All others belong to its arithmetic, and stay
//! in the code.

use cranelift_entity::{EntitySet, SecondaryMap};
use frit_kernel::{Expr, Kernel, Reg, Stmt, Ty, walk};

/// A larger kernel is hardly ever the same at another shape.
const MAX_STATEMENTS: usize = 400;

/// A use of a constant by the expression that defines `user`.
#[derive(Clone, Copy)]
pub struct Size {
    pub user: Reg,
    pub constant: Reg,
    pub bits: u64,
}

/// In the order of the code. `None` if the kernel is better left as it is.
pub fn find(kernel: &Kernel) -> Option<Vec<Size>> {
    let (mut positional, mut constants) = (EntitySet::new(), SecondaryMap::<Reg, Option<u64>>::new());
    let (mut sizes, mut statements) = (vec![], 0);
    walk(&kernel.body, &mut |stmt| {
        statements += 1;
        let &Stmt::Let(user, expr) = stmt else { return };
        let operands = expr.operands();
        match expr {
            Expr::Const(bits) if matches!(kernel.regs[user], Ty::I32 | Ty::I64) => constants[user] = Some(bits),
            Expr::Const(_) | Expr::Get(_) => {}
            _ if operands.iter().all(|&reg| positional.contains(reg) || constants[reg].is_some()) => {
                positional.insert(user);
                sizes.extend(
                    operands.iter().filter_map(|&constant| Some(Size { user, constant, bits: constants[constant]? })),
                );
            }
            _ => {}
        }
    });
    (statements + kernel.param_words() <= MAX_STATEMENTS && !kernel.is_cooperative()).then_some(sizes)
}
