//! Moves into a pass what is done to its results: dividing by the sums, rounding, and putting the heads in their place.

use frit_ir::{Author, Literal, Op, OpKind, Place, Program, Region, Value, Values};
use frit_types::{ArrayType, Dims, Loc};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use crate::rewrite::rewrite;
use crate::survey::Types;

/// The search repeats itself, and gives up after this many.
const MAX_OPS: usize = 400;

/// For each dimension of an array: where a program's tile starts, and which of the tile's dimensions runs along it.
type Spot = Vec<(Value, Option<usize>)>;

struct Known {
    uses: FxHashMap<Value, usize>,
    splats: FxHashMap<Value, OpKind>,
}

pub fn absorb_epilogues(mut program: Program) -> Program {
    let mut uses = FxHashMap::<Value, usize>::default();
    let mut count = |values: &[Value]| values.iter().for_each(|&value| *uses.entry(value).or_default() += 1);
    count(&program.body.results);
    program.body.walk(&mut |op| {
        [&op.operands].into_iter().chain(op.regions.iter().map(|inner| &inner.results)).for_each(|values| count(values))
    });
    let mut splats = FxHashMap::default();
    program.body.walk(&mut |op| match &op.kind {
        OpKind::Constant(literal) if literal.splat().is_some() => _ = splats.insert(op.results[0], op.kind.clone()),
        _ => {}
    });
    visit(&mut program.body, &mut program.types, &Known { uses, splats });
    rewrite(program, &|_, _| None)
}

fn visit(region: &mut Region, types: &mut Types, known: &Known) {
    let mut position = 0;
    while let Some(op) = region.ops.get_mut(position) {
        op.regions.iter_mut().for_each(|inner| visit(inner, types, known));
        if let OpKind::Grid { author: Author::Attention, .. } = op.kind {
            for result in 0..op.results.len() {
                position += usize::from(absorb(region, position, result, types, known).is_some());
            }
        }
        position += 1;
    }
}

/// The store that makes a result of a pass, and where it goes.
fn store_of(grid: &Op, result: usize) -> Option<(usize, Spot)> {
    let body = &grid.regions[0];
    let position = body.ops.iter().position(|op| op.results[..] == [body.results[result]])?;
    let Op { kind: OpKind::Store(place), operands, .. } = &body.ops[position] else { return None };
    let along = place.along.iter().zip(&place.steps).map(|(&dim, &step)| (step == 1).then_some(dim));
    Some((position, operands[Place::INDICES..].iter().copied().zip(along).collect()))
}

/// Has a grid store the last of a chain of ops in the place of its first. Its fresh array goes in front of it.
fn absorb(region: &mut Region, position: usize, result: usize, types: &mut Types, known: &Known) -> Option<()> {
    let grid = &region.ops[position];
    let ((store, mut spot), first) = (store_of(grid, result)?, grid.results[result]);
    let store_op = &grid.regions[0].ops[store];
    let shape = Some(types[store_op.operands[2]].shape.clone()).filter(|shape| shape.len() == 2)?;
    let mut tiles = Tiles { region, known, grid, types, shape, loc: store_op.loc, ops: vec![] };
    let (mut last, mut chain, mut best) = (first, vec![], None);
    while let Some(user) =
        region.ops.iter().position(|op| known.uses.get(&last) == Some(&1) && op.operands.contains(&last))
    {
        match &region.ops[user].kind {
            OpKind::Transpose { permutation } => spot = permutation.iter().map(|&dim| spot[dim]).collect(),
            kind if kind.is_elementwise() => {}
            _ => break,
        }
        last = region.ops[user].results[0];
        chain.push(user);
        let Some(tile) = tiles.of(last, &spot) else { break };
        // Features stay next to each other.
        if spot[spot.len() - 1].1 == Some(1) && tiles.types[last].bytes() <= tiles.types[first].bytes() {
            best = Some((user, tile, spot.clone()));
        }
    }
    let ((user, tile, spot), Tiles { ops, shape, loc, .. }) = (best?, tiles);

    let (mask, last) = (store_op.operands[1], region.ops[user].results[0]);
    let ty = types[last].clone();
    let is_over = |&dim: &usize| spot[dim].1.is_some_and(|along| !ty.shape[dim].is_multiple_of(shape[along]));
    let place = Place {
        along: spot.iter().map(|dim| dim.1.unwrap_or(0)).collect(),
        steps: spot.iter().map(|dim| dim.1.is_some().into()).collect(),
        overhang: (0..spot.len()).filter(is_over).collect(),
    };
    let [fresh, param, stored] = [(); 3].map(|()| types.push(ty.clone()));
    let operands = [param, mask, tile].into_iter().chain(spot.iter().map(|dim| dim.0)).collect();
    chain.iter().rev().filter(|&&link| link <= user).for_each(|&link| _ = region.ops.remove(link));
    let grid = &mut region.ops[position];
    (grid.operands[result], grid.results[result]) = (fresh, last);
    let body = &mut grid.regions[0];
    body.ops.remove(store);
    body.ops.extend(ops.into_iter().chain([plain(OpKind::Store(Box::new(place)), operands, stored, loc)]));
    (body.params[1 + result], body.results[result]) = (param, stored);
    region.ops.insert(position, plain(OpKind::Constant(Literal::from_bits(ty.dtype, [0])), smallvec![], fresh, loc));
    Some(())
}

fn plain(kind: OpKind, operands: Values, result: Value, loc: Loc) -> Op {
    Op { kind, operands, results: smallvec![result], regions: vec![], loc }
}

/// Computes, inside a grid, its program's tile of values that follow it.
struct Tiles<'a> {
    region: &'a Region,
    known: &'a Known,
    grid: &'a Op,
    types: &'a mut Types,
    shape: Dims,
    loc: Loc,
    ops: Vec<Op>,
}

impl Tiles<'_> {
    /// Only of what follows element by element from the program's own results.
    fn of(&mut self, value: Value, spot: &Spot) -> Option<Value> {
        let (kind, operands) = if let Some(result) = self.grid.results.iter().position(|&own| own == value) {
            let (store, _) = store_of(self.grid, result).filter(|(_, own)| own == spot)?;
            let dims = spot.iter().filter_map(|dim| dim.1).collect();
            (OpKind::Broadcast { dims }, smallvec![self.grid.regions[0].ops[store].operands[2]])
        } else if let Some(splat) = self.known.splats.get(&value) {
            (splat.clone(), smallvec![])
        } else {
            let op = self.region.ops.iter().find(|op| op.results[..] == [value])?;
            match &op.kind {
                OpKind::Transpose { permutation } => {
                    let mut own = spot.clone();
                    permutation.iter().zip(spot).for_each(|(&dim, &place)| own[dim] = place);
                    return self.of(op.operands[0], &own);
                }
                OpKind::Broadcast { dims } => {
                    let is_whole =
                        dims.iter().map(|&dim| &self.types[value].shape[dim]).eq(&self.types[op.operands[0]].shape);
                    return self.of(op.operands[0], &is_whole.then(|| dims.iter().map(|&dim| spot[dim]).collect())?);
                }
                kind if kind.is_elementwise() && self.ops.len() < MAX_OPS => {
                    (kind.clone(), op.operands.iter().map(|&operand| self.of(operand, spot)).collect::<Option<_>>()?)
                }
                _ => return None,
            }
        };
        let tile = self.types.push(ArrayType::new(self.types[value].dtype, &self.shape));
        self.ops.push(plain(kind, operands, tile, self.loc));
        Some(tile)
    }
}
