//! Symbolic indices.
//!
//! An [`Index`] is a constant plus a weighted sum of *atoms*: unknowns, and quotients, remainders and clamps of other
//! indices. Every atom has a known range. Indices are kept in a normal form, so that `==` finds most equal ones. That
//! is how the planner sees that an op leaves a dimension alone, and how lowering sees that a thread already holds an
//! element, or that four elements lie side by side.

use cranelift_entity::{PrimaryMap, entity_impl};
use num_integer::gcd;
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Atom(u32);
entity_impl!(Atom);

/// A weighted sum of atoms. The default is the empty sum.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Sum(u32);
entity_impl!(Sum);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Index {
    pub sum: Sum,
    pub constant: i64,
}

/// One index for each dimension of an array.
pub type Coords = SmallVec<[Index; 4]>;

impl std::fmt::Debug for Sum {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "sum{}", self.0)
    }
}

impl Index {
    pub const ZERO: Self = Self { sum: Sum(0), constant: 0 };

    pub fn of(constant: usize) -> Self {
        Self::ZERO.plus(constant as i64)
    }

    pub fn plus(self, constant: i64) -> Self {
        Self { constant: self.constant + constant, ..self }
    }

    pub fn as_constant(self) -> Option<i64> {
        (self.sum == Sum(0)).then_some(self.constant)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Whatever its maker means by this key, from zero to the given maximum.
    Unknown(u64, i64),
    /// The dividend is never negative.
    Div(Index, i64),
    Mod(Index, i64),
    Clamp(Index, i64, i64),
}

type Terms = SmallVec<[(Atom, i64); 4]>;

/// The least and the greatest value.
pub type Range = (i64, i64);

struct Facts<T> {
    what: T,
    range: Range,
    /// The union of the marks of the unknowns inside.
    marks: u64,
}

pub struct Indices {
    atoms: PrimaryMap<Atom, Facts<Kind>>,
    sums: PrimaryMap<Sum, Facts<Terms>>,
    atom_ids: FxHashMap<Kind, Atom>,
    sum_ids: FxHashMap<Terms, Sum>,
}

impl Default for Indices {
    fn default() -> Self {
        let mut indices = Self {
            atoms: PrimaryMap::new(),
            sums: PrimaryMap::new(),
            atom_ids: FxHashMap::default(),
            sum_ids: FxHashMap::default(),
        };
        indices.intern(smallvec![], 0);
        indices
    }
}

impl Indices {
    /// An unknown in `0..size`. `marks` are bits that [`marks`](Self::marks) reports of every index that involves it.
    pub fn unknown(&mut self, key: u64, size: usize, marks: u64) -> Index {
        let max = size as i64 - 1;
        self.atom(Kind::Unknown(key, max), (0, max.max(0)), marks)
    }

    pub fn kind(&self, atom: Atom) -> Kind {
        self.atoms[atom].what
    }

    /// Older atoms first.
    pub fn terms(&self, sum: Sum) -> &[(Atom, i64)] {
        &self.sums[sum].what
    }

    pub fn range(&self, x: Index) -> Range {
        let (low, high) = self.sums[x.sum].range;
        (low + x.constant, high + x.constant)
    }

    pub fn marks(&self, x: Index) -> u64 {
        self.sums[x.sum].marks
    }

    pub fn atom_marks(&self, atom: Atom) -> u64 {
        self.atoms[atom].marks
    }

    /// The greatest key among the unknowns that `x` involves.
    pub fn greatest_key(&self, x: Index) -> Option<u64> {
        let key = |&(atom, _): &(Atom, i64)| match self.kind(atom) {
            Kind::Unknown(key, _) => Some(key),
            Kind::Div(inner, _) | Kind::Mod(inner, _) | Kind::Clamp(inner, ..) => self.greatest_key(inner),
        };
        self.terms(x.sum).iter().filter_map(key).max()
    }

    /// Whether `x`, apart from its constant, is always a multiple of `n`.
    pub fn steps_by(&self, x: Index, n: usize) -> bool {
        self.terms(x.sum).iter().all(|&(_, weight)| weight % n as i64 == 0)
    }

    /// The least that one of its terms moves `x`, of those that involve the unknown with this mark.
    pub fn least_jump(&self, x: Index, mark: u64) -> usize {
        let involved = self.terms(x.sum).iter().filter(|&&(atom, _)| self.atoms[atom].marks & mark != 0);
        involved.map(|&(_, weight)| weight.unsigned_abs() as usize).min().unwrap_or(0)
    }

    /// About how far `x` moves when the unknown with this mark grows by one. `None` if that depends on data.
    pub fn slope(&self, x: Index, mark: u64) -> Option<f64> {
        let involved = self.terms(x.sum).iter().filter(|&&(atom, _)| self.atoms[atom].marks & mark != 0);
        involved
            .map(|&(atom, weight)| {
                let slope = match self.kind(atom) {
                    Kind::Unknown(key, _) => (key < 64).then_some(1.0)?,
                    Kind::Div(..) => 0.0,
                    Kind::Mod(inner, _) | Kind::Clamp(inner, ..) => self.slope(inner, mark)?,
                };
                Some(weight as f64 * slope)
            })
            .sum()
    }

    /// The sum of `weight * index` over the parts.
    pub fn combine(&mut self, parts: impl IntoIterator<Item = (Index, i64)>) -> Index {
        let (mut terms, mut constant) = (Terms::new(), 0);
        for (x, weight) in parts {
            constant += x.constant * weight;
            self.accumulate(&mut terms, x.sum, weight);
        }
        while terms.len() > 1 && self.rejoin(&mut terms, &mut constant) {}
        self.intern(terms, constant)
    }

    pub fn add(&mut self, a: Index, b: Index) -> Index {
        self.combine([(a, 1), (b, 1)])
    }

    pub fn sub(&mut self, a: Index, b: Index) -> Index {
        self.combine([(a, 1), (b, -1)])
    }

    pub fn scale(&mut self, x: Index, factor: usize) -> Index {
        self.combine([(x, factor as i64)])
    }

    pub fn dot(&mut self, coords: &[Index], strides: &[usize]) -> Index {
        self.combine(coords.iter().zip(strides).map(|(&x, &stride)| (x, stride as i64)))
    }

    /// The row-major position of `coords`.
    pub fn flatten(&mut self, coords: &[Index], shape: &[usize]) -> Index {
        self.dot(coords, &frit_types::strides(shape))
    }

    /// The coordinates of a row-major position, which must lie inside `shape`.
    pub fn unflatten(&mut self, mut position: Index, shape: &[usize]) -> Coords {
        let mut coords: Coords = smallvec![Index::ZERO; shape.len()];
        let Some(first) = shape.iter().position(|&size| size > 1) else { return coords };
        for dim in (first + 1..shape.len()).rev() {
            (position, coords[dim]) = self.div_mod(position, shape[dim]);
        }
        coords[first] = position;
        coords
    }

    /// Floor division and its remainder.
    pub fn div_mod(&mut self, x: Index, divisor: usize) -> (Index, Index) {
        let d = divisor as i64;
        if d == 1 {
            return (x, Index::ZERO);
        }
        if let Some(constant) = x.as_constant() {
            return (Index::ZERO.plus(constant.div_euclid(d)), Index::ZERO.plus(constant.rem_euclid(d)));
        }
        let (whole, rest) = self.split(x, d);
        let high = self.range(rest).1;
        if high < d {
            return (whole, rest);
        }
        let (quotient, remainder) = self.divide_rest(rest, d, high);
        (self.add(whole, quotient), remainder)
    }

    pub fn clamp(&mut self, x: Index, low: i64, high: i64) -> Index {
        let range = self.range(x);
        if low <= range.0 && range.1 <= high {
            return x;
        }
        let (low, high) = (range.0.clamp(low, high), range.1.clamp(low, high));
        self.atom(Kind::Clamp(x, low, high), (low, high), self.marks(x))
    }

    /// The greatest number that divides every change of `x`. 0 for a constant.
    pub fn step(&self, x: Index) -> i64 {
        self.terms(x.sum).iter().fold(0, |step, &(_, weight)| gcd(step, weight))
    }

    /// `x` where that is in `0..size`, and elsewhere some other such index. Unlike a clamp, it keeps aligned runs
    /// together.
    pub fn somewhere(&mut self, x: Index, size: usize) -> Index {
        self.somewhere_in_runs(x, size, 16)
    }

    /// The same for runs that divide `longest`.
    pub fn somewhere_in_runs(&mut self, x: Index, size: usize, longest: usize) -> Index {
        let (range, run) = (self.range(x), gcd(gcd(self.step(x), size as i64), longest as i64));
        if 0 <= range.0 && range.1 < size as i64 {
            return x;
        }
        let (runs, within) = self.div_mod(x, run as usize);
        let runs = self.clamp(runs, 0, size as i64 / run - 1);
        self.combine([(runs, run), (within, 1)])
    }

    /// `x` as `d * whole + rest`, where the least value of `rest` lies in `0..d`.
    fn split(&mut self, x: Index, d: i64) -> (Index, Index) {
        let (mut whole, rest): (Terms, Terms) =
            self.terms(x.sum).iter().copied().partition(|&(_, weight)| weight % d == 0);
        whole.iter_mut().for_each(|term| term.1 /= d);
        let rest = self.intern(rest, x.constant);
        let carry = self.range(rest).0.div_euclid(d);
        (self.intern(whole, carry), rest.plus(-carry * d))
    }

    fn divide_rest(&mut self, x: Index, d: i64, high: i64) -> (Index, Index) {
        // Low digits that cannot carry do not reach the quotient: (4 a + 1) / 8 is a / 2.
        let mut factors: SmallVec<[i64; 4]> = self.terms(x.sum).iter().map(|&(_, weight)| gcd(weight, d)).collect();
        factors.sort_unstable();
        for factor in factors.into_iter().rev().filter(|&factor| factor > 1) {
            let (upper, lower) = self.split(x, factor);
            if self.range(lower).1 < factor {
                let (quotient, remainder) = self.div_mod(upper, (d / factor) as usize);
                return (quotient, self.combine([(remainder, factor), (lower, 1)]));
            }
        }
        let marks = self.marks(x);
        let quotient = match self.lone(x) {
            Some(Kind::Mod(inner, m)) if m % d == 0 => {
                let (quotient, remainder) = self.div_mod(inner, d as usize);
                return (self.div_mod(quotient, (m / d) as usize).1, remainder);
            }
            Some(Kind::Div(inner, first)) => self.div_mod(inner, (first * d) as usize).0,
            _ => self.atom(Kind::Div(x, d), (0, high / d), marks),
        };
        (quotient, self.atom(Kind::Mod(x, d), (0, d - 1), marks))
    }

    /// Undoes one division: `d (x / d) + x % d` is `x`, and `d (x / d % m) + x % d` is `x % (d m)`.
    fn rejoin(&mut self, terms: &mut Terms, constant: &mut i64) -> bool {
        for low in 0..terms.len() {
            let (Kind::Mod(x, d), weight) = (self.kind(terms[low].0), terms[low].1) else { continue };
            for high in 0..terms.len() {
                if terms[high].1 != weight * d {
                    continue;
                }
                let quotient = self.div_mod(x, d as usize).0;
                let joined = match self.kind(terms[high].0) {
                    kind if self.lone(quotient) == Some(kind) => x,
                    Kind::Mod(upper, m) if upper == quotient => self.div_mod(x, (d * m) as usize).1,
                    _ => continue,
                };
                terms.remove(low.max(high));
                terms.remove(low.min(high));
                *constant += joined.constant * weight;
                self.accumulate(terms, joined.sum, weight);
                return true;
            }
        }
        false
    }

    /// The atom that `x` is, if it is nothing more.
    fn lone(&self, x: Index) -> Option<Kind> {
        match self.terms(x.sum) {
            &[(atom, 1)] if x.constant == 0 => Some(self.kind(atom)),
            _ => None,
        }
    }

    fn accumulate(&self, terms: &mut Terms, sum: Sum, factor: i64) {
        for &(atom, weight) in self.terms(sum) {
            match terms.binary_search_by_key(&atom, |term| term.0) {
                Ok(at) => terms[at].1 += weight * factor,
                Err(at) => terms.insert(at, (atom, weight * factor)),
            }
        }
        terms.retain(|term| term.1 != 0);
    }

    fn atom(&mut self, kind: Kind, range: Range, marks: u64) -> Index {
        if range.0 == range.1 {
            return Index::ZERO.plus(range.0);
        }
        let atom = *self.atom_ids.entry(kind).or_insert_with(|| self.atoms.push(Facts { what: kind, range, marks }));
        self.intern(smallvec![(atom, 1)], 0)
    }

    fn intern(&mut self, terms: Terms, constant: i64) -> Index {
        let sum = *self.sum_ids.entry(terms).or_insert_with_key(|terms| {
            let (mut range, mut marks) = ((0, 0), 0);
            for &(atom, weight) in terms {
                let facts = &self.atoms[atom];
                let (a, b) = (facts.range.0 * weight, facts.range.1 * weight);
                range = (range.0 + a.min(b), range.1 + a.max(b));
                marks |= facts.marks;
            }
            self.sums.push(Facts { what: terms.clone(), range, marks })
        });
        Index { sum, constant }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(indices: &Indices, x: Index, unknowns: &[i64]) -> i64 {
        let atom = |atom| match indices.kind(atom) {
            Kind::Unknown(key, _) => unknowns[key as usize],
            Kind::Div(x, d) => (value(indices, x, unknowns) as u64 / d as u64) as i64,
            Kind::Mod(x, d) => (value(indices, x, unknowns) as u64 % d as u64) as i64,
            Kind::Clamp(x, low, high) => value(indices, x, unknowns).clamp(low, high),
        };
        x.constant + indices.terms(x.sum).iter().map(|&(a, weight)| atom(a) * weight).sum::<i64>()
    }

    #[test]
    fn flattening_undoes_unflattening() {
        let mut indices = Indices::default();
        let thread = indices.unknown(0, 105, 0);
        let position = indices.scale(thread, 4).plus(1);
        for shape in [&[420][..], &[7, 60], &[3, 1, 5, 7, 4], &[2, 5, 6, 7]] {
            let coords = indices.unflatten(position, shape);
            assert_eq!(indices.flatten(&coords, shape), position, "{shape:?}");
        }
    }

    #[test]
    fn random_expressions_keep_their_values_and_ranges() {
        let mut seed = 1u64;
        let mut random = |n: usize| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (seed >> 33) as usize % n
        };
        for _ in 0..3000 {
            let mut indices = Indices::default();
            let sizes = [1 + random(8), 1 + random(40), 1 + random(300)];
            let unknowns = sizes.map(|size| random(size) as i64);
            let mut made: Vec<_> = (0..3).map(|k| (indices.unknown(k as u64, sizes[k], 0), unknowns[k])).collect();
            for _ in 0..10 {
                let ((x, a), (y, b)) = (made[made.len() - 1 - random(3)], made[random(made.len())]);
                let (n, shift) = ([2, 3, 4, 6, 8, 12][random(6)], random(9) as i64 - 4);
                match random(4) {
                    0 => made.push((indices.combine([(x, n), (y, 1)]), a * n + b)),
                    1 => made.push((indices.sub(x, y).plus(shift), a - b + shift)),
                    2 => made.push((indices.clamp(x, shift, n * 4), a.clamp(shift, n * 4))),
                    _ => {
                        let (quotient, remainder) = indices.div_mod(x, n as usize);
                        made.extend([(remainder, a.rem_euclid(n)), (quotient, a.div_euclid(n))]);
                    }
                }
            }
            for (x, expected) in made {
                assert_eq!(value(&indices, x, &unknowns), expected);
                let (low, high) = indices.range(x);
                assert!((low..=high).contains(&expected));
            }
        }
    }
}
