//! The *epilogue* of a matmul: the ops after it that a library does before it stores the result.

use std::cell::OnceCell;

use frit_ir::{Op, OpKind, Region, Value};
use frit_types::{BinaryOp, DType, Matmul, MatmulSizes};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::strided::Strided;
use super::{Site, gelu};
use crate::survey::Survey;

/// The ops of one region, by the values that they take and give.
pub(super) struct Users<'a, 'p> {
    pub survey: &'a Survey<'p>,
    pub region: &'p Region,
    /// Most regions have no matmul, and never need these.
    places: OnceCell<FxHashMap<Value, Places>>,
}

/// Positions in the region.
#[derive(Default)]
struct Places {
    definition: Option<usize>,
    users: SmallVec<[usize; 2]>,
}

impl<'a, 'p> Users<'a, 'p> {
    pub fn of(survey: &'a Survey<'p>, region: &'p Region) -> Self {
        Self { survey, region, places: OnceCell::new() }
    }

    /// The positions of the ops that have a value as an operand.
    pub fn positions(&self, value: Value) -> &[usize] {
        self.places(value).map_or(&[], |places| &places.users)
    }

    /// The op that has the only use of a value, if that is in this region.
    pub fn only(&self, value: Value) -> Option<&'p Op> {
        self.positions(value).first().filter(|_| self.survey.uses[value] == 1).map(|&at| &self.region.ops[at])
    }

    fn is_earlier(&self, value: Value, other: Value) -> bool {
        let [first, second] = [value, other].map(|value| self.places(value).and_then(|places| places.definition));
        first < second
    }

    fn places(&self, value: Value) -> Option<&Places> {
        let all = self.places.get_or_init(|| {
            let mut all = FxHashMap::<Value, Places>::default();
            for (at, op) in self.region.ops.iter().enumerate() {
                op.operands.iter().for_each(|&operand| all.entry(operand).or_default().users.push(at));
                op.results.iter().for_each(|&result| all.entry(result).or_default().definition = Some(at));
            }
            all
        });
        all.get(&value)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Epilogue {
    pub last: Value,
    pub matmul: Matmul,
    pub bias: Option<Value>,
    pub addend: Option<Value>,
}

/// The epilogues that a matmul could have, the shortest first. `result` has its elements in the order of the call's.
pub(super) fn candidates(site: &Site, users: &Users, result: Value, matmul: Matmul) -> Vec<Epilogue> {
    let (survey, mut found) = (site.survey, Vec::new());
    let mut now = Epilogue { last: result, matmul, bias: None, addend: None };
    while let Some(user) = users.only(now.last) {
        let other = user.operands.iter().copied().find(|&operand| operand != now.last);
        match (&user.kind, other) {
            (OpKind::Reshape, _) => {
                now.last = user.results[0];
                continue;
            }
            // A conversion has to round, so nothing may follow it.
            (OpKind::Convert, _)
                if found.is_empty() && survey.types[user.results[0]].dtype == matmul.arithmetic.operands =>
            {
                now.matmul.arithmetic.result = matmul.arithmetic.operands;
                return vec![Epilogue { last: user.results[0], ..now }];
            }
            (OpKind::Binary(BinaryOp::Add), Some(other)) => match term(site, users, other, matmul.sizes) {
                Some(Term::Bias(row)) if now.bias.is_none() => (now.bias, now.matmul.bias) = (Some(row), true),
                Some(Term::Addend) if now.addend.is_none() => (now.addend, now.matmul.addend) = (Some(other), true),
                _ => break,
            },
            _ => break,
        }
        now.last = user.results[0];
        found.push(now);
    }
    // A library's `tanh` is too rough for wider types.
    if matches!(matmul.arithmetic.result, DType::F16 | DType::BF16)
        && let Some(last) = gelu::find(users, now.last)
    {
        found.push(Epilogue { last, matmul: Matmul { gelu: true, ..now.matmul }, ..now });
    }
    found
}

enum Term {
    Bias(Value),
    Addend,
}

fn term(site: &Site, users: &Users, value: Value, sizes: MatmulSizes) -> Option<Term> {
    let (survey, rows) = (site.survey, sizes.batch * sizes.rows);
    let Strided { source, strides, .. } = Strided::of(survey, value).reshape(&[rows, sizes.columns])?;
    let elements = survey.types[source].elements();
    if strides[..] == [0, 1] && elements == sizes.columns {
        return Some(Term::Bias(source));
    }
    // An addend has to be in memory anyway, or a kernel would do better. A later one would keep the factors alive.
    let is_dense = strides[..] == [sizes.columns, 1] && elements == rows * sizes.columns;
    (is_dense && is_stored(survey, source) && users.is_earlier(source, site.op.results[0])).then_some(Term::Addend)
}

/// Whether an array is likely to be in memory, whatever reads it.
pub(super) fn is_stored(survey: &Survey, source: Value) -> bool {
    survey.definition(source).is_none_or(|op| match op.kind {
        OpKind::Constant(_) | OpKind::Iota { .. } => false,
        OpKind::Dot(_) | OpKind::Call(_) | OpKind::While | OpKind::Case | OpKind::Barrier => true,
        OpKind::Binary(BinaryOp::Add) if op.operands.iter().any(|&operand| is_matmul(survey, operand)) => true,
        _ => survey.uses[source] > 1,
    })
}

fn is_matmul(survey: &Survey, value: Value) -> bool {
    survey.definition(Strided::of(survey, value).source).is_some_and(|op| matches!(op.kind, OpKind::Dot(_)))
}
