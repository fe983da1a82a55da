//! Declares a kernel's memories: the buffers that it is passed, and its own arrays, each in the nearest space with
//! room.

use frit_ir::Value;
use frit_kernel::{Fallback, Mem, Memory, Space, element};
use frit_types::{ArrayType, DType, Dims, strides};
use rustc_hash::FxHashMap;

use super::code::Code;
use super::instance::Instance;
use super::memref::MemRef;
use crate::index::Index;
use crate::passes::Alternating;

/// What a kernel takes as an argument.
#[derive(Clone)]
pub enum Param {
    Value(Value),
    Scratch(ArrayType),
}

pub struct Allocator<'a, 'p> {
    instance: &'a Instance<'a, 'p>,
    buffers: FxHashMap<Value, Mem>,
    /// The same buffers as whole words, for atomics.
    words: FxHashMap<Value, Mem>,
    /// For each enclosing loop of the program: 0 or 1, by turns.
    parities: Vec<Index>,
    declared: Declared,
}

#[derive(Default)]
pub struct Declared {
    /// What each global memory stands for.
    pub params: FxHashMap<Mem, Param>,
    pub private: Vec<Mem>,
    pub lasting: Vec<Mem>,
    pub alternating: Vec<Alternating>,
    /// The private arrays that stand in for a nearer place, which had no room.
    pub spills: Vec<(Mem, Fallback)>,
}

impl<'a, 'p> Allocator<'a, 'p> {
    pub fn new(instance: &'a Instance<'a, 'p>) -> Self {
        Self {
            instance,
            buffers: FxHashMap::default(),
            words: FxHashMap::default(),
            parities: vec![],
            declared: Declared::default(),
        }
    }

    pub fn finish(self) -> Declared {
        self.declared
    }

    /// Enters a loop of the program. `parity` is 0 and 1 in its iterations by turns.
    pub fn enter_loop(&mut self, parity: Index) {
        self.parities.push(parity);
    }

    pub fn leave_loop(&mut self) {
        self.parities.pop();
    }

    pub fn is_in_loop(&self) -> bool {
        !self.parities.is_empty()
    }

    /// Notes an array that is not filled at first.
    pub fn leave_unfilled(&mut self, memref: &MemRef) {
        self.declared.lasting.push(memref.mem);
    }

    pub fn is_buffer_of(&self, memref: &MemRef, value: Value) -> bool {
        self.buffers.get(&value) == Some(&memref.mem)
    }

    /// A value's buffer as an array of another type.
    pub fn words(&mut self, code: &mut Code, value: Value, ty: &ArrayType) -> Mem {
        let mem = self.words.get(&value).copied().unwrap_or_else(|| self.param(code, Param::Value(value), ty, true));
        self.words.insert(value, mem);
        mem
    }

    /// An array for a value that is too large for registers.
    pub fn spill(&mut self, code: &mut Code, dtype: DType, shape: &[usize]) -> MemRef {
        let memref = self.array(code, dtype, shape, self.instance.threads);
        self.declared.spills.push((memref.mem, Fallback::RegisterSpill));
        memref
    }

    /// A value's buffer, from `origin` on.
    pub fn buffer(&mut self, code: &mut Code, value: Value, origin: &[Index], writable: bool) -> MemRef {
        let ty = &self.instance.graph.types[value];
        let mem =
            self.buffers.get(&value).copied().unwrap_or_else(|| self.param(code, Param::Value(value), ty, writable));
        self.buffers.insert(value, mem);
        let strides = strides(&ty.shape);
        let base = code.indices.dot(origin, &strides);
        MemRef { mem, dtype: ty.dtype, base, strides, lane: self.instance.lane, wide_loads: !writable, duplicate: None }
    }

    /// Fresh memory for the instance, which runs of `span` threads share. Where those fit a block, each block of a grid
    /// has a copy of its own, and may keep different things in it.
    pub fn array(&mut self, code: &mut Code, dtype: DType, shape: &[usize], span: usize) -> MemRef {
        let (cell, count) = (element::cell(dtype), shape.iter().product::<usize>());
        let padded = count.next_multiple_of(16 / cell.bytes());
        let instances = self.instance.count;
        let groups = self.instance.block_threads.div_ceil(self.instance.threads);
        let fits = padded * groups * cell.bytes() <= self.instance.target.shared_bytes;
        let is_per_block =
            span <= self.instance.block_threads && (fits || self.instance.threads > self.instance.block_threads);
        let scratch =
            |cells| Memory { space: Space::Global { param: self.declared.params.len(), writable: true }, cell, cells };
        let (mut strides, mut lane) = (strides(shape), self.instance.lane);
        let (memory, base) =
            if self.instance.threads == 1 && count * cell.bytes() <= self.instance.target.local_array_bytes {
                (Memory { space: Space::Local, cell, cells: count }, Index::ZERO)
            } else if self.instance.threads == 1 && fits && self.instance.strategy.caches_private_arrays {
                strides.iter_mut().for_each(|stride| *stride *= groups);
                (Memory { space: Space::Shared { offset: 0 }, cell, cells: padded * groups }, self.instance.thread)
            } else if self.instance.threads == 1 {
                // Neighbouring instances are neighbouring lanes, so they go side by side.
                strides.iter_mut().for_each(|stride| *stride *= instances);
                (scratch(count * instances), self.instance.number)
            } else if is_per_block {
                let (group, within) = code.indices.div_mod(self.instance.thread, self.instance.threads);
                lane = within;
                (
                    Memory { space: Space::Shared { offset: 0 }, cell, cells: padded * groups },
                    code.indices.scale(group, padded),
                )
            } else {
                (scratch(padded * instances), code.indices.scale(self.instance.number, padded))
            };
        let mem = code.b.declare(memory);
        self.declared.private.push(mem);
        if let Space::Global { .. } = memory.space {
            self.declared.params.insert(mem, Param::Scratch(ArrayType::new(dtype, &[memory.cells])));
        }
        if matches!(memory.space, Space::Global { .. }) && span <= self.instance.block_threads {
            self.declared
                .spills
                .push((mem, if self.instance.threads == 1 { Fallback::LocalSpill } else { Fallback::SharedSpill }));
        }
        MemRef { mem, dtype, base, strides, lane, wide_loads: self.instance.threads > 1, duplicate: None }
    }

    /// Memory for two versions of a part. [`MemRef::half`] picks one.
    pub fn halves(&mut self, code: &mut Code, dtype: DType, shape: &[usize]) -> MemRef {
        let both: Dims = [2].iter().chain(shape).copied().collect();
        self.array(code, dtype, &both, self.instance.threads)
    }

    /// An array that is written afresh in each iteration of the loop around it, if there is one, and read in that
    /// iteration.
    pub fn transient(&mut self, code: &mut Code, dtype: DType, shape: &[usize], span: usize) -> MemRef {
        let Some(&parity) = self.parities.last().filter(|_| span > self.instance.block_threads) else {
            return self.array(code, dtype, shape, span);
        };
        let halves = self.halves(code, dtype, shape);
        self.declared.alternating.push(Alternating { mem: halves.mem, depth: self.parities.len() });
        halves.half(code, parity)
    }

    /// Declares the kernel's next argument.
    fn param(&mut self, code: &mut Code, param: Param, ty: &ArrayType, writable: bool) -> Mem {
        let space = Space::Global { param: self.declared.params.len(), writable };
        let mem = code.b.declare(Memory { space, cell: element::cell(ty.dtype), cells: ty.elements() });
        self.declared.params.insert(mem, param);
        mem
    }
}
