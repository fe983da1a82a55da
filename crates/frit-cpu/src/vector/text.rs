//! The text form, which leaves out dead values and writes constants where they are used.
//!
//! ```text
//! b3(v20: f32x8):
//!   v24: f32x8 = load f32 v22 + [0, 4, ..]
//!   v25: f32x8 = fma v24, 0.5, v20
//!   branch v28, b3(v25), b4
//! ```

use std::fmt::{self, Display, Formatter};

use cranelift_entity::EntitySet;
use frit_kernel::{Ty, eval};

use super::{Access, Comparison, Edge, Function, Location, Op, Type, Value};

impl Display for Function {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let live = self.live_values();
        writeln!(f, "function {} for {}, {} lanes", self.name, self.machine.isa, self.machine.lanes)?;
        for (block, data) in &self.blocks {
            let params = data.params().filter(|&param| live.contains(param));
            let params = in_parentheses(params.map(|param| format!("{param}: {}", self.type_text(self.ty(param)))));
            writeln!(f, "{block}{params}:{}", if data.is_cold { " cold" } else { "" })?;
            for value in data.body().filter(|&value| live.contains(value) && self.as_lanes(value).is_none()) {
                writeln!(f, "  {}", self.line(value))?;
            }
            let edges = list(data.edges.iter().map(|edge| self.edge_text(edge, &live)));
            match data.condition {
                Some(condition) => writeln!(f, "  branch {}, {edges}", self.operand(condition))?,
                None if data.edges.is_empty() => writeln!(f, "  return")?,
                None => writeln!(f, "  jump {edges}")?,
            }
        }
        Ok(())
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

fn in_parentheses(items: impl Iterator<Item = String>) -> String {
    Some(list(items)).filter(|text| !text.is_empty()).map(|text| format!("({text})")).unwrap_or_default()
}

fn number(ty: Ty, bits: u64) -> String {
    match ty {
        Ty::Pred => (bits == 1).to_string(),
        Ty::F32 => format!("{:?}", f32::from_bits(bits as u32)),
        Ty::F64 => format!("{:?}", f64::from_bits(bits)),
        Ty::I32 | Ty::I64 => eval::signed(ty, bits).to_string(),
    }
}

impl Function {
    pub(super) fn line(&self, value: Value) -> String {
        let op = self.op(value);
        let with_operands = |name: &str| {
            let mut operands = vec![];
            self.each_operand(op, |operand| operands.push(self.operand(operand)));
            format!("{name} {}", operands.join(", "))
        };
        let text = match op {
            Op::Param => "param".into(),
            Op::Constant(_) | Op::Lanes(_) => self.operand(value),
            Op::Unary(op, _) => with_operands(op.name()),
            Op::Binary(op, ..) => with_operands(op.name()),
            Op::Compare(Comparison { direction, signed, .. }) => {
                with_operands(&format!("{}{direction}", if signed { "" } else { "u" }))
            }
            Op::Fma(..) => with_operands("fma"),
            Op::Select(..) => with_operands("select"),
            Op::Cast(cast, _) => with_operands(&format!("cast {cast}")),
            Op::TrailingZeros(_) => with_operands("trailing_zeros"),
            Op::Splat(_) => with_operands("splat"),
            Op::Extract(_, lane) => format!("{}, {lane}", with_operands("extract")),
            Op::Permute(..) => with_operands("permute"),
            Op::Bits(_) => with_operands("bits"),
            Op::Mask(_) => with_operands("mask"),
            Op::Frame(start) => format!("frame {start}"),
            Op::Load(cell, location) => format!("load {cell} {}", self.location_text(location)),
            Op::Store(cell, location, value) => {
                format!("store {cell} {}, {}", self.location_text(location), self.operand(value))
            }
            Op::LoadLanes(id) => format!("load {}", self.access_text(&self.accesses[id])),
            Op::StoreLanes(id, value) => {
                format!("store {}, {}", self.access_text(&self.accesses[id]), self.operand(value))
            }
            Op::FetchAdd(..) => with_operands("atomic_add"),
            Op::CompareExchange { .. } => with_operands("atomic_exchange"),
        };
        match self.nodes[value].ty {
            Some(ty) => format!("{value}: {} = {text}", self.type_text(ty)),
            None => text,
        }
    }

    fn type_text(&self, ty: Type) -> String {
        if ty.is_vector { format!("{}x{}", ty.lane, self.machine.lanes) } else { ty.lane.to_string() }
    }

    fn operand(&self, value: Value) -> String {
        match (self.op(value), self.nodes[value].ty) {
            (Op::Constant(bits), Some(ty)) => number(ty.lane, bits),
            (Op::Lanes(table), Some(ty)) => {
                format!("[{}]", list(self.tables[table][..self.machine.lanes].iter().map(|&x| number(ty.lane, x))))
            }
            _ => value.to_string(),
        }
    }

    fn location_text(&self, Location { pointer, offset }: Location) -> String {
        format!("{} + {offset}", self.operand(pointer))
    }

    fn access_text(&self, access: &Access) -> String {
        let Access { cell, pointer, offsets, shift, lanes, .. } = *access;
        let (all, step) = (0..self.machine.lanes, offsets[1] - offsets[0]);
        let offset = |lane| if lanes.contains(lane) { offsets[lane].to_string() } else { "_".into() };
        let is_even = all.clone().all(|lane| lanes.contains(lane) && offsets[lane] == offsets[0] + lane as i64 * step);
        let offsets = if is_even { format!("{}, {}, ..", offsets[0], offsets[1]) } else { list(all.map(offset)) };
        let index = access.index.map(|index| format!(" + ({} << {shift})", self.operand(index))).unwrap_or_default();
        let mask = access.mask.map(|mask| format!(" where {}", self.operand(mask))).unwrap_or_default();
        format!("{cell} {} + [{offsets}]{index}{mask}", self.operand(pointer))
    }

    fn edge_text(&self, edge: &Edge, live: &EntitySet<Value>) -> String {
        let passed = edge.args.iter().zip(self.blocks[edge.to].params()).filter(|&(_, param)| live.contains(param));
        format!("{}{}", edge.to, in_parentheses(passed.map(|(&arg, _)| self.operand(arg))))
    }
}
