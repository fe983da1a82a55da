//! The attributes of a call. A list has an entry for each factor of a matmul, or for each axis of a convolution.

use frit_types::{
    Arithmetic, Axis, Call, Convolution, DType, Library, Matmul, MatmulOperand, MatmulSizes, Problem, Role, Routine,
    SizedRoutine,
};

use super::{Reader, Writer};
use crate::signature::Checked;

impl Writer {
    pub(super) fn call(&mut self, Call { library, problem }: &Call) -> &mut Self {
        self.one("library", library).one("problem", problem.name());
        match problem {
            Problem::Routine(SizedRoutine { routine, dtype, batch, sizes }) => {
                self.routine(*routine).one("dtype", dtype).list("batch", batch).list("sizes", sizes)
            }
            Problem::Matmul(Matmul { arithmetic, sizes, factors, right, scale, bias, addend, gelu }) => self
                .arithmetic(*arithmetic)
                .list("sizes", &[sizes.batch, sizes.rows, sizes.columns, sizes.terms])
                .list("elements", &factors.map(|factor| factor.elements))
                .per_dim("offsets", factors.iter().map(|factor| &factor.offset), 0)
                .per_dim("member_strides", factors.iter().map(|factor| &factor.member_stride), 0)
                .list("line_strides", &factors.map(|factor| factor.line_stride))
                .per_dim("transposed", factors.iter().map(|factor| &factor.transposed), false)
                .per_dim("right", [right], arithmetic.operands)
                .flag("scale", *scale)
                .flag("bias", *bias)
                .flag("addend", *addend)
                .flag("gelu", *gelu),
            Problem::Convolution(convolution) => {
                let Convolution { wanted, arithmetic, images, groups, inputs, outputs, axes, outputs_last } =
                    convolution;
                self.one("wanted", wanted).arithmetic(*arithmetic).list("sizes", &[images, groups, inputs, outputs]);
                for &role in Role::ALL {
                    self.list(role.name(), &axes.iter().map(|axis| axis.length(role)).collect::<Vec<_>>());
                }
                self.per_dim("strides", axes.iter().map(|axis| &axis.stride), 1)
                    .per_dim("dilations", axes.iter().map(|axis| &axis.dilation), 1)
                    .per_dim("low", axes.iter().map(|axis| &axis.low), 0)
                    .flag("outputs_last", *outputs_last)
            }
        }
    }

    fn arithmetic(&mut self, Arithmetic { operands, result, tf32 }: Arithmetic) -> &mut Self {
        self.one("operands", operands).one("result", result).flag("tf32", tf32)
    }
}

impl Reader<'_> {
    pub(super) fn call(&mut self) -> Checked<Call> {
        let library = self.named("library", Library::from_name)?;
        let problem = match self.sized::<String>("problem", 1, None)?[0].as_str() {
            "matmul" => Problem::Matmul(self.matmul()?),
            "convolution" => Problem::Convolution(self.convolution()?),
            name => {
                let routine =
                    Routine::from_name(name).ok_or_else(|| format!("`{name}` is not a value of `problem`"))?;
                let (routine, dtype) = (self.routine(routine)?, self.named("dtype", DType::from_name)?);
                Problem::Routine(SizedRoutine {
                    routine,
                    dtype,
                    batch: self.list("batch")?,
                    sizes: self.list("sizes")?,
                })
            }
        };
        Ok(Call { library, problem })
    }

    fn matmul(&mut self) -> Checked<Matmul> {
        let (sizes, elements) = (self.sized("sizes", 4, None)?, self.sized("elements", 2, None)?);
        let (offsets, members) = (self.sized("offsets", 2, Some(0))?, self.sized("member_strides", 2, Some(0))?);
        let (lines, transposed) = (self.sized("line_strides", 2, None)?, self.sized("transposed", 2, Some(false))?);
        let factor = |side: usize| MatmulOperand {
            elements: elements[side],
            offset: offsets[side],
            member_stride: members[side],
            line_stride: lines[side],
            transposed: transposed[side],
        };
        let arithmetic = self.arithmetic()?;
        let right = self.sized("right", 1, Some(arithmetic.operands.to_string()))?.remove(0);
        Ok(Matmul {
            arithmetic,
            right: DType::from_name(&right).ok_or_else(|| format!("`{right}` is not a value of `right`"))?,
            scale: self.flag("scale")?,
            sizes: MatmulSizes { batch: sizes[0], rows: sizes[1], columns: sizes[2], terms: sizes[3] },
            factors: [0, 1].map(factor),
            bias: self.flag("bias")?,
            addend: self.flag("addend")?,
            gelu: self.flag("gelu")?,
        })
    }

    fn convolution(&mut self) -> Checked<Convolution> {
        let (sizes, input) = (self.sized("sizes", 4, None)?, self.list("input")?);
        let rank = input.len();
        let (filter, output) = (self.sized("filter", rank, None)?, self.sized("output", rank, None)?);
        let (strides, dilations) = (self.sized("strides", rank, Some(1))?, self.sized("dilations", rank, Some(1))?);
        let low = self.sized("low", rank, Some(0))?;
        let axis = |k: usize| Axis {
            input: input[k],
            filter: filter[k],
            output: output[k],
            stride: strides[k],
            dilation: dilations[k],
            low: low[k],
        };
        Ok(Convolution {
            wanted: self.named("wanted", Role::from_name)?,
            arithmetic: self.arithmetic()?,
            images: sizes[0],
            groups: sizes[1],
            inputs: sizes[2],
            outputs: sizes[3],
            axes: (0..rank).map(axis).collect(),
            outputs_last: self.flag("outputs_last")?,
        })
    }

    fn arithmetic(&mut self) -> Checked<Arithmetic> {
        let (operands, result) = (self.named("operands", DType::from_name)?, self.named("result", DType::from_name)?);
        Ok(Arithmetic { operands, result, tf32: self.flag("tf32")? })
    }
}
