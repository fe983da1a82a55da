//! What only the wide form says.
//!
//! It is a dialect of Cranelift IR that Cranelift itself would refuse. A conversion keeps the number of lanes, a vector
//! may be shifted by a vector, and what has no instruction at all is a call of an [`Intrinsic`].

use std::array;

use cranelift_codegen::ir::types::{F32X8, I16X8, I32X8, I64X4};
use cranelift_codegen::ir::{AbiParam, ExtFuncData, ExternalName, Inst, InstBuilder, Signature, Type, Value};
use frit_kernel::{Cast, Ty};
use frit_types::named_enum;
use smallvec::smallvec;

use super::clif::{Clif, Parts};
use crate::LANES;

named_enum! {
    pub enum Intrinsic {
        /// Of two floats or vectors of them, the first if it is less, and else the second.
        FirstIfLess = "first_if_less",
        FirstIfGreater = "first_if_greater",
        /// Half of a vector.
        Low = "low",
        High = "high",
        Concatenate = "concatenate",
        /// The low halves of the 64-bit lanes of two vectors.
        Narrow = "narrow",
        /// The 32-bit lanes of a vector that another one numbers.
        Permute = "permute",
        ToF16 = "to_f16",
        FromF16 = "from_f16",
        /// Takes a vector, a pointer and a mask. Memory is not touched for the other lanes, and need not exist.
        StoreMasked = "store_masked",
    }
}

impl Intrinsic {
    pub fn named(name: &ExternalName) -> Option<Self> {
        Self::ALL.iter().copied().find(|intrinsic| *name == intrinsic.external_name())
    }

    fn external_name(self) -> ExternalName {
        ExternalName::testcase(self.name())
    }
}

impl Clif<'_> {
    pub fn call(&mut self, intrinsic: Intrinsic, args: &[Value], result: Option<Type>) -> Inst {
        let key = (intrinsic, self.ty(args[0]));
        let callee = self.intrinsics.get(&key).copied().unwrap_or_else(|| {
            let mut signature = Signature::new(self.func.signature.call_conv);
            signature.params.extend(args.iter().map(|&arg| AbiParam::new(self.ty(arg))));
            signature.returns.extend(result.map(AbiParam::new));
            let (name, signature) = (intrinsic.external_name(), self.import_signature(signature));
            self.import_function(ExtFuncData { name, signature, colocated: false, patchable: false })
        });
        self.intrinsics.insert(key, callee);
        self.ins().call(callee, args)
    }

    pub fn intrinsic(&mut self, intrinsic: Intrinsic, result: Type, args: &[Value]) -> Value {
        let call = self.call(intrinsic, args, Some(result));
        self.func.dfg.first_result(call)
    }

    /// The conversions that have vector instructions.
    pub fn cast_wide(&mut self, cast: Cast, from: Ty, to: Ty, parts: &[Value]) -> Option<Parts> {
        let vector = self.width.vector_type(to);
        let half = |ty: Type| ty.lane_type().by(LANES as u32 / 2).expect("four lanes make a vector");
        Some(match (cast, from, to) {
            (Cast::ToF16, ..) => {
                let packed = self.intrinsic(Intrinsic::ToF16, I16X8, parts);
                smallvec![self.ins().uextend(I32X8, packed)]
            }
            (Cast::FromF16, ..) => {
                let packed = self.ins().ireduce(I16X8, parts[0]);
                smallvec![self.intrinsic(Intrinsic::FromF16, F32X8, &[packed])]
            }
            (_, Ty::I32, Ty::I64) | (_, Ty::I32 | Ty::F32, Ty::F64) => {
                let widen = |which| {
                    let half = self.intrinsic(which, half(self.ty(parts[0])), parts);
                    self.cast(cast, vector, half)
                };
                [Intrinsic::Low, Intrinsic::High].map(widen).into_iter().collect()
            }
            (Cast::Signed, Ty::F64, Ty::F32 | Ty::I32) => {
                let halves = [parts[0], parts[1]].map(|part| self.cast(cast, half(vector), part));
                smallvec![self.intrinsic(Intrinsic::Concatenate, vector, &halves)]
            }
            _ => return None,
        })
    }

    /// Gives each lane the value of its source.
    pub fn permute_wide(&mut self, parts: &[Value], sources: [usize; LANES]) -> Parts {
        let (ty, part_lanes) = (self.ty(parts[0]), LANES / parts.len());
        let pieces = parts.len();
        let permute = |sources: &[usize]| {
            let piece = |index: usize| (sources[index / pieces] % part_lanes * pieces + index % pieces) as u64;
            let indices = self.constant_parts(Ty::I32, array::from_fn(piece))[0];
            let mut drawn = |part: usize| self.intrinsic(Intrinsic::Permute, ty, &[parts[part], indices]);
            let first = sources[0] / part_lanes;
            let from_first = drawn(first);
            if sources.iter().all(|source| source / part_lanes == first) {
                return from_first;
            }
            let from_other = drawn(1 - first);
            let is_first = |lane: usize| u64::from(sources[lane] / part_lanes == first).wrapping_neg();
            let mask = self.vector_constant(I64X4, &array::from_fn::<_, 4, _>(is_first));
            self.choose(mask, from_first, from_other)
        };
        sources.chunks(part_lanes).map(permute).collect()
    }
}
